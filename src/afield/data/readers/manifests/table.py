"""The table that every manifest format is read into, and its size limits."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from afield.data.names import SEVERAL
from afield.errors import AfieldError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 5_000_000
MAX_CELL_LENGTH = 4096
# Stands for a list or a record in a cell. It is refused only if its column is used.
COMPOUND = "\0"
PLAIN = "a manifest"  # As against a tool's export.
COCO, VOC = "a COCO file", "Pascal VOC's lists"

Source = Path | str  # A manifest, or what messages call a table in memory.


class NoLabelsError(AfieldError):
    """A table lists images, but gives none of them a label."""


class Row(NamedTuple):
    """Cells as they were typed, and the row's number as an editor shows it."""

    number: int
    cells: list[str]

    def cell(self, position: int) -> str:
        """A cell without its padding. A short row's last cells are empty."""
        return self.cells[position].strip() if position < len(self.cells) else ""


class Manifest(NamedTuple):
    """A header, and the rows below it."""

    header: Row
    rows: Iterable[Row]
    kind: str = PLAIN
    skips_blanks: bool = False  # It lists unlabelled images too.
    has_header: bool = True
    guessed_encoding: str = ""
    annotations: tuple[str, ...] = ()  # In an export, the columns that may hold the annotations.
    root: Path | None = None  # Where its images are, if its format says so.

    def name_of(self, position: int) -> str:
        """What messages call a column."""
        name = self.header.cells[position].strip()
        return f"'{name:.40}'" if self.has_header and name else f"column {position + 1}"


def row_error(path: Source, number: int, cause: str) -> AfieldError:
    """The error for one row of a manifest."""
    return AfieldError(f"{path}, row {number}: {cause}")


def check_size(path: Source, rows: int = 0, size: int = 0) -> None:
    """Refuse a manifest that has too many rows, or too much text once unpacked."""
    if rows > MAX_ROWS or size > MAX_BYTES:
        limit = f"{MAX_ROWS:,} rows" if rows > MAX_ROWS else f"{MAX_BYTES / 2**20:g} MiB of text"
        raise AfieldError(
            f"{path} is over the limit of {limit} for a manifest. "
            "Remove the rows and columns that are not needed, or give the images as a folder."
        )


def cell_text(value: object) -> str:
    """A typed value as text. A missing value is empty, and a list of values is joined."""
    if value is None or value != value:
        return ""
    if isinstance(value, dict) and list(value) == ["choices"]:  # Label Studio's list.
        value = value["choices"]
    if isinstance(value, list | tuple) and all(isinstance(each, str | int) for each in value):
        return SEVERAL.join(map(str, value))
    return COMPOUND if isinstance(value, list | dict | tuple | bytes) else str(value)
