"""Finding a manifest's header, or standing in for one."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from afield.data.images.formats import has_image_suffix
from afield.data.names import name_key, part_named
from afield.data.readers.manifests.columns import has_known_name, header_score, is_by_position
from afield.data.readers.manifests.table import Manifest, Row, row_error
from afield.data.settings import DataSettings
from afield.errors import AfieldError

HEADER_WITHIN = 50
_NUMBER = re.compile(r"-?\d+(\.\d*)?")


def first_rows(rows: Iterable[Row]) -> tuple[list[Row], Iterator[Row]]:
    """The rows among which a header may be, and the others. Empty rows are dropped."""
    filled = (row for row in rows if any(map(str.strip, row.cells)))
    return list(islice(filled, HEADER_WITHIN)), filled


def find_table(path: Path, rows: Iterable[Row], settings: DataSettings) -> Manifest:
    """The table below any title rows. Without a header, the columns are path, label[, domain]."""
    head, rest = first_rows(rows)
    if not head:
        raise AfieldError(f"{path} is empty. A manifest has the columns path, label and domain.")
    start = next((i for i, row in enumerate(head) if lists_image(row)), len(head))
    if start == len(head) and is_by_position(settings):  # A table of ids.
        named = (i + 1 for i, row in enumerate(head[:3]) if has_known_name(row.cells))
        start = next(named, 0)
    above = head[:start]
    scores = [header_score(row.cells, settings) for row in above]
    if any(scores):
        position = scores.index(max(scores))
    elif start == len(head) or any(
        _header_width(row) >= max(_width(head[start]), 2) for row in above
    ):
        # A header with unknown names: `find_columns` will say which one is missing.
        position = max(range(len(above)), key=lambda i: _header_width(above[i]))
    else:
        header = _assumed_header(path, head[start:], settings)
        return Manifest(header, chain(head[start:], rest), has_header=False)
    return Manifest(head[position], chain(head[position + 1 :], rest))


def lists_image(row: Row) -> bool:
    """Whether a cell has the name of an image file."""
    return any(has_image_suffix(cell.strip()) for cell in row.cells)


def _assumed_header(path: Path, rows: list[Row], settings: DataSettings) -> Row:
    first = rows[0]
    names = _assumed_names([cell.strip() for cell in first.cells if cell.strip()])
    if not has_image_suffix(first.cell(0)):
        # The lists of Google's AutoML, and of MedMNIST, start with the split.
        has_split = part_named(first.cell(0)) and has_image_suffix(first.cell(1))
        names = ["split", "path", "label"] if has_split and _width(first) == 3 else []
    if not names and not is_by_position(settings):
        cause = (
            "there is no header, and the row is not `path, label` or `path, label, domain`. Add "
            "one, or name the columns by position, as in data.path_column=1, data.label_column=2."
        )
        raise row_error(path, first.number, cause)
    is_wide = is_by_position(settings) or _width(first) > 3
    width = max(len(row.cells) for row in rows) if is_wide else 0
    return Row(first.number, [*names, *map(str, range(len(names) + 1, width + 1))])


def _assumed_names(cells: list[str]) -> list[str]:
    """The roles of a first row's leading cells; none if they are not clear."""
    if len(cells) > 3:  # A label, then a box or other measurements.
        is_clear = not _NUMBER.fullmatch(cells[1]) and all(map(_NUMBER.fullmatch, cells[2:]))
        return ["path", "label"] if is_clear else []
    if len(cells) < 3:
        return ["path", "label"][: len(cells)]
    image, second, third = cells
    folders = [name_key(name) for name in re.split(r"[/\\]", image)[:-1]]
    if folders[-2:] == [name_key(second), name_key(third)] and second != third:
        return ["path", "domain", "label"]
    return ["path", "label", "split" if part_named(third) else "domain"]


def _width(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _header_width(row: Row) -> int:
    """pandas leaves the name of its index, the first column, blank."""
    return _width(row) + (_width(row) > 1 and not row.cells[0].strip())
