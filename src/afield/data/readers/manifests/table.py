"""The table that every manifest format is read into, and its size limits."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from afield.errors import AfieldError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 5_000_000
MAX_CELL_LENGTH = 4096
# Stands for a list or a record in a cell. It is refused only if its column is used.
COMPOUND = "\0"


class Row(NamedTuple):
    """Cells as they were typed, and the row's number as an editor shows it."""

    number: int
    cells: list[str]


class Manifest(NamedTuple):
    """A header, and the rows below it."""

    header: Row
    rows: Iterable[Row]


def row_error(path: Path, number: int, cause: str) -> AfieldError:
    """The error for one row of a manifest."""
    return AfieldError(f"{path}, row {number}: {cause}")


def check_size(path: Path, rows: int = 0, size: int = 0) -> None:
    """Refuse a manifest that has too many rows, or too much text once unpacked."""
    if rows > MAX_ROWS or size > MAX_BYTES:
        limit = f"{MAX_ROWS:,} rows" if rows > MAX_ROWS else f"{MAX_BYTES / 2**20:g} MiB of text"
        raise AfieldError(
            f"{path} is over the limit of {limit} for a manifest. "
            "Remove the rows and columns that are not needed, or give the images as a folder."
        )


def cell_text(value: object) -> str:
    """A typed value as text. A missing value is empty."""
    if value is None or value != value:
        return ""
    return COMPOUND if isinstance(value, list | dict | tuple | bytes) else str(value)
