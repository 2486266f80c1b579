"""Rendering tables in each text format, with user-supplied names escaped."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    """A table of text. The first column holds labels, and the others figures.

    Attributes:
        bold: The row and column of each figure that is the best.
        key: Words that tell it from other tables, for LaTeX's label.
        math: Whether $...$ in its labels is a formula.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    bold: frozenset[tuple[int, int]] = frozenset()
    key: str = ""
    math: bool = False


def printable(text: object) -> str:
    """Text with its control characters escaped, so that it is safe to print to a terminal."""
    spaced = (" " if unicodedata.category(c) == "Zs" else c for c in str(text))
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in spaced)


def terminal_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], left: int, width: int | None
) -> str:
    """The first `left` columns are aligned left. Cells wrap to `width`, or to the terminal's."""
    from rich import box, console, table, text

    drawn = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, title in enumerate(map(printable, header)):
        side: Any = "left" if column < left else "right"
        drawn.add_column(text.Text(title), justify=side, overflow="fold")
    for row in rows:
        drawn.add_row(*(text.Text(printable(cell)) for cell in row))
    out = io.StringIO()
    console.Console(file=out, width=width, color_system=None, force_jupyter=False).print(drawn)
    return re.sub(r" +\n", "\n", out.getvalue())


def terminal(tables: Sequence[Table]) -> str:
    return "".join(
        f"{printable(each.title)}\n{terminal_table(each.header, each.rows, 1, 10**4)}"
        + "".join(f"{printable(note)}\n" for note in [*each.notes, ""])
        for each in tables
    )


def _marked_up(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """The header and the rows, escaped but for formulas. `bold` has {} for a figure."""

    def cell(row: int, column: int, text: str) -> str:
        text = _with_formulas(text, escape) if table.math else escape(text)
        return bold.format(text) if (row, column) in table.bold else text

    return [
        [cell(row, column, text) for column, text in enumerate(line)]
        for row, line in enumerate([table.header, *table.rows], start=-1)
    ]


def _with_formulas(text: str, escape: Callable[[str], str]) -> str:
    """A span with a character that would end the cell, or start HTML, stays text."""
    parts = re.split(r"(\$(?:[^$%&#|<]|<(?=[\s\d=]))+\$)", printable(text))
    return "".join(part if number % 2 else escape(part) for number, part in enumerate(parts))


def markdown(tables: Sequence[Table]) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word is no emphasis, so art_painting stays legible.
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = []
    for table in tables:
        rule = "|:--|" + "--:|" * (len(table.header) - 1)
        header, *rows = map(line, _marked_up(table, escape, "**{}**"))
        blocks += [
            f"### {escape(table.title)}",
            "\n".join([header, rule, *rows]),
            "\n".join(f"- {escape(note)}" for note in table.notes),
        ]
    return "\n\n".join(blocks) + "\n"


_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, these two would be read as an argument of \\.
    "*": "{*}",
    "±": r"$\pm$",
}


def latex(tables: Sequence[Table]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(c, c) for c in printable(unicodedata.normalize("NFC", text)))

    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}"]
    labels: Counter[str] = Counter()
    for table in tables:
        header, *rows = map(line, _marked_up(table, escape, r"\textbf{{{}}}"))
        notes = [*table.notes, *(["The best of each column is in bold."] if table.bold else [])]
        caption = " ".join([f"{table.title}.", *notes])
        labels[label := "-".join(re.findall(r"[a-z0-9]+", table.key.lower()))] += 1
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_with_formulas(caption, escape) if table.math else escape(caption)}}}",
            rf"\label{{tab:{label}{f':{labels[label]}' if labels[label] > 1 else ''}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    return "\n".join(lines)


FORMATS = {"terminal": terminal, "markdown": markdown, "latex": latex}
