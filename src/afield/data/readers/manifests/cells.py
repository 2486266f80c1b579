"""Reading the cells of a manifest's rows: plain values, paths from a template, one-hot labels."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from string import Formatter

from afield.data.names import NO_LABELS, SEVERAL, UNSURE, tidy
from afield.data.readers.manifests.columns import position_of
from afield.data.readers.manifests.table import (
    MAX_CELL_LENGTH,
    Manifest,
    Row,
    Source,
    cell_text,
    check_size,
    row_error,
)
from afield.data.settings import SKIP, DataSettings
from afield.errors import AfieldError

Reader = Callable[[Row], str]

_PADDING = re.compile(r"^[\s\u200b]+|[\s\u200b]+$")
_LIST_AS_TEXT = re.compile(r"""\[["'].*["']\]|\{"choices":.*\}""")
_TRUTH = {"1": True, "1.0": True, "1,0": True, "true": True}
_TRUTH |= {"0": False, "0.0": False, "0,0": False, "false": False, "": False}
_MINUS_ONE = {"-1", "-1.0", "-1,0"}
_NOT_KNOWN = {*_MINUS_ONE, "?", "na", "nan", "n/a", "#n/a"}
# Columns of 0 and 1 that exclude each other less often are no single label.
_LEAST_ONE_HOT = 0.8


def data_rows(source: Source, table: Manifest) -> Iterator[Row]:
    """The rows that hold data, within the limit on their number."""
    header = [cell.strip() for cell in table.header.cells]
    width = max((position for position, name in enumerate(header, 1) if name), default=0)
    for count, row in enumerate(table.rows, 1):
        check_size(source, count)
        stripped = [cell.strip() for cell in row.cells]
        if not any(stripped) or stripped[:width] == header[:width]:  # Joined files repeat it.
            continue
        if any(stripped[len(header) :]):
            cause = (
                f"there are more cells than the {len(header)} columns. "
                "Put quotes around a cell that holds the separator."
            )
            raise row_error(source, row.number, cause)
        yield row


def read_cell(source: Source, row: Row, role: str, position: int) -> str:
    """One plain value, which may be empty."""
    text = row.cell(position)
    if len(text) > MAX_CELL_LENGTH:
        cause = f"the {role} is over the limit of {MAX_CELL_LENGTH} characters. Check the column."
        raise row_error(source, row.number, cause)
    if not text.isprintable():
        text = _PADDING.sub("", text)
        if any(character in text for character in ("\0" if role == "path" else "\0\r\n")):
            cause = f"the {role} is a list, a record or several lines. Give one plain value."
            raise row_error(source, row.number, cause)
        # A file's name need not be valid text.
        if role != "path" and re.search(r"[\udc80-\udcff]", text):
            cause = f"the {role} {text!r} has undecodable bytes. Retype it, or set data.encoding."
            raise row_error(source, row.number, cause)
    if role == "label" and _LIST_AS_TEXT.fullmatch(text):  # As pandas and Label Studio write one.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            text = cell_text(ast.literal_eval(text)).strip("\0") or text
    return text if role == "path" else tidy(text)


def template_reader(source: Source, header: Row, template: str) -> Reader:
    """A function from a row to its path, by `data.path_template`."""
    pieces = [
        (text, None if name is None else position_of(source, header, name), digits)
        for text, name, digits, _ in Formatter().parse(template)
    ]

    def field(row: Row, position: int, digits: str | None) -> str:
        value = read_cell(source, row, "path", position)
        return value.removesuffix(".0").zfill(int(digits.rstrip("d"))) if digits else value

    return lambda row: "".join(
        text if position is None else text + field(row, position, digits)
        for text, position, digits in pieces
    )


def roboflow_columns(source: Source, header: Row, rows: Sequence[Row]) -> list[int]:
    """In Roboflow's `_classes.csv`, every column after the first is a class, whatever its name."""
    if Path(source).name != "_classes.csv":
        return []
    others = [position for position in range(1, len(header.cells)) if header.cell(position)]
    return others if all(_is_binary(rows, position) for position in others) else []


def one_hot_with_label(header: Row, rows: Sequence[Row], taken: dict[str, int]) -> list[int]:
    """One-hot columns of which one only looks like the label, as a class called `Y` does."""
    if header.cell(taken["label"]).lower() == "label" or not _is_binary(rows, taken["label"]):
        return []
    marks = one_hot_columns(header, rows, {"path": taken.get("path", -1)})
    is_exact = all(sum(bool(_truth(row, position)) for position in marks) == 1 for row in rows)
    return marks if is_exact and len(marks) > 2 and taken["label"] in marks else []


def one_hot_columns(header: Row, rows: Sequence[Row], taken: dict[str, int]) -> list[int]:
    """The columns of 0 and 1 that mark each row's class; none if the table is not like that.

    A class may be called `camera`, so columns with other roles count too, where that fits better.
    """
    named = (position for position, name in enumerate(header.cells) if name.strip())
    binary = [p for p in named if p != taken.get("path") and _is_binary(rows, p)]
    choices = [[position for position in binary if position not in taken.values()], binary]
    fits = [sum(sum(bool(_truth(row, p)) for p in c) == 1 for row in rows) for c in choices]
    best = choices[fits.index(max(fits))]
    return best if len(best) > 1 and max(fits) >= _LEAST_ONE_HOT * len(rows) else []


def one_hot_reader(source: Source, header: Row, positions: list[int]) -> Reader:
    """A function from a row to the names of its columns that hold 1."""
    names = {position: read_cell(source, header, "label", position) for position in positions}

    def read(row: Row) -> str:
        marks = {position: _truth(row, position) for position in positions}
        for position in (position for position, mark in marks.items() if mark is None):
            raise _not_one_hot(source, row, names[position], row.cells[position].strip())
        return SEVERAL.join(names[position] for position, mark in marks.items() if mark)

    return read


def overlap(rows: Sequence[Row], positions: list[int]) -> bool:
    """Whether a row has 1 in several of these columns."""
    return any(sum(bool(_truth(row, p)) for p in positions) > 1 for row in rows)


def multi_label_columns(header: Row, rows: Sequence[Row], taken: dict[str, int]) -> list[int]:
    """The columns of 0 and 1, if the table has little else. A few among others are mere facts."""
    # Two groups are of no use, so such a column is a label like `person`.
    roles = {position for role, position in taken.items() if role != "group"}
    free = [p for p, name in enumerate(header.cells) if name.strip() and p not in roles]
    binary = [position for position in free if _is_binary(rows, position, _NOT_KNOWN)]
    others = {*free} - {*binary, *taken.values()}
    return binary if len(binary) > max(2 * len(others), 1) else []


def multi_label_reader(
    source: Source, header: Row, rows: Sequence[Row], positions: list[int], settings: DataSettings
) -> Reader | None:
    """Like `one_hot_reader`, with labels that are not known. None if the columns are one-hot.

    A blank is not known where its column has zeros too, and -1 is 0 in a table of 1 and -1 alone.
    """
    values = {p: {row.cell(p).lower() for row in rows} for p in positions}
    used = set().union(*values.values())
    if settings.multi_label == "never" or not (
        settings.multi_label == "always"
        or (used & _NOT_KNOWN and settings.label_column)
        or overlap(rows, positions)
    ):
        return None
    zeros = {value for value, truth in _TRUTH.items() if value and not truth}
    meaning: dict[str, bool | None] = dict.fromkeys(_NOT_KNOWN) | _TRUTH
    if not used & {"", *zeros}:
        meaning |= dict.fromkeys(_MINUS_ONE, False)
    open_blanks = {p for p in positions if values[p] & zeros and settings.blank_label != "0"}
    names = {position: read_cell(source, header, "label", position) for position in positions}

    def read(row: Row) -> str:
        labels = []
        for position, name in names.items():
            if (cell := row.cell(position).lower()) not in meaning:
                raise _not_one_hot(source, row, name, row.cell(position))
            if meaning[cell] is None or (not cell and position in open_blanks):
                labels.append(UNSURE + name)
            elif meaning[cell]:
                labels.append(name)
        if not labels and settings.blank_label not in ("", "0", SKIP):
            return settings.blank_label
        return SEVERAL.join(labels) or NO_LABELS

    return read


def _is_binary(rows: Sequence[Row], position: int, more: Collection[str] = ()) -> bool:
    """A few other values are taken for mistakes, which reading their rows will name."""
    counts = Counter(row.cell(position).lower() for row in rows)
    del counts[""]
    mistakes = sum(count for value, count in counts.items() if value not in {*_TRUTH, *more})
    return mistakes < counts.total() / 10


def _truth(row: Row, position: int) -> bool | None:
    return _TRUTH.get(row.cell(position).lower())


def _not_one_hot(source: Source, row: Row, name: str, value: str) -> AfieldError:
    cause = (
        f"'{name}' is '{value:.40}', and several label columns must hold 0 or 1. "
        "Correct it, or name just one in data.label_column, whose values are then the classes."
    )
    return row_error(source, row.number, cause)
