"""Escaping CSV cells against formula injection in spreadsheets."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import IO, Any

_NUMBER = re.compile(r"-\d+(\.\d+)?")


def could_run(text: str) -> bool:
    """Whether a spreadsheet would take `text` for a formula. A negative number is not one."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return risky and not _NUMBER.fullmatch(text)


def text_cell(text: str) -> str:
    return f"'{text}" if could_run(text) else text


def path_cell(path: str) -> str:
    """A path as a safe cell: ./ in front stops a formula, and the path still opens."""
    return f"./{path}" if could_run(path) else path


def csv_writer(file: IO[str], delimiter: str = ",") -> Any:
    """A `csv.writer` that ends rows in \\n, and still quotes a cell that holds \\r."""
    # The module quotes only the line breaks that are in its own terminator.
    lines = SimpleNamespace(write=lambda line: file.write(line.removesuffix("\r\n") + "\n"))
    return csv.writer(lines, delimiter=delimiter)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows with the same keys, under a header."""
    text = io.StringIO()
    writer = csv_writer(text)
    writer.writerow(map(text_cell, rows[0]))
    for row in rows:
        writer.writerow(text_cell(cell) if isinstance(cell, str) else cell for cell in row.values())
    return text.getvalue()
