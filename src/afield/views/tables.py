"""Rendering tables in each text format, with user-supplied names escaped."""

import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """A table of text. The first column holds labels, and the others figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def printable(text: object) -> str:
    """Text with its control characters escaped, so that it is safe to print to a terminal."""
    spaced = (" " if unicodedata.category(c) == "Zs" else c for c in str(text))
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in spaced)


def terminal(tables: Sequence[Table]) -> str:
    from rich.cells import cell_len

    out = io.StringIO()
    for table in tables:
        lines = [[printable(cell) for cell in line] for line in (table.header, *table.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["─" * width for width in widths])
        print(printable(table.title), file=out)
        for line in lines:
            gaps = [
                " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
            ]
            figures = (gap + cell for gap, cell in zip(gaps[1:], line[1:], strict=True))
            print("   ".join([line[0] + gaps[0], *figures]).rstrip(), file=out)
        print(*map(printable, table.notes), "", sep="\n", file=out)
    return out.getvalue()


def markdown(tables: Sequence[Table]) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word is no emphasis, so art_painting stays legible.
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escape, cells))} |"

    blocks = []
    for table in tables:
        rule = "|:--|" + "--:|" * (len(table.header) - 1)
        blocks += [
            f"### {escape(table.title)}",
            "\n".join([line(table.header), rule, *map(line, table.rows)]),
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
        return " & ".join(map(escape, cells)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}"]
    for table in tables:
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(' '.join([f'{table.title}.', *table.notes]))}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    return "\n".join(lines)


FORMATS = {"terminal": terminal, "markdown": markdown, "latex": latex}
