"""Manifests in xlsx workbooks."""

import datetime
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from afield.data.readers.manifests.columns import header_score
from afield.data.readers.manifests.header import find_table, first_rows, lists_image
from afield.data.readers.manifests.table import Manifest, Row, cell_text, check_size
from afield.data.settings import DataSettings
from afield.errors import AfieldError, first_line, import_extra, listing, unknown_name

# A sheet's XML is about twice as long as the same rows in a CSV file.
_MARKUP_FACTOR = 2
_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?")
_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"')
# A formula that no spreadsheet program has computed. One that gives "" has the type `str`.
_UNCOMPUTED = re.compile(
    rb'<c r="([A-Z]{1,3}\d+)"(?![^>]*t="str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>'
)


def read_workbook(path: Path, settings: DataSettings) -> Manifest:
    """Read the sheet that lists images. Cells read as the spreadsheet shows them."""
    try:
        return find_table(path, _read_rows(path, settings), settings)
    except AfieldError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise AfieldError(
            f"Cannot read {path} as an xlsx workbook: {first_line(error)}. "
            "Save it again, as xlsx or CSV."
        ) from error


def _read_rows(path: Path, settings: DataSettings) -> list[Row]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if not any(member.filename.startswith("xl/") for member in members):
        raise AfieldError(
            f"{path} is a zip file but no xlsx workbook. If it holds images, end its name in "
            ".zip; if it is a spreadsheet, save it as xlsx or CSV."
        )
    markup = sum(member.file_size for member in members if "/media/" not in member.filename)
    check_size(path, size=markup // _MARKUP_FACTOR)
    openpyxl = import_extra("openpyxl", f"Reading {path}", "tables")
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions.
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet = _choose_sheet(path, book.worksheets, settings)
        return list(_completed(_rows(path, sheet), sheet))


def _completed(rows: Iterator[Row], sheet: Any) -> Iterator[Row]:
    """Fill the cells that openpyxl's streaming reader leaves empty though they are not."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:
        markup = source.read()
    merged, uncomputed = defaultdict(list), defaultdict(list)
    for reference in _MERGED.findall(markup):
        column, top, _, bottom = range_boundaries(reference.decode())
        merged[top].append((column - 1, bottom))
    for reference in _UNCOMPUTED.findall(markup) if b"<f" in markup else ():
        column, number, _, _ = range_boundaries(reference.decode())
        uncomputed[number].append(column - 1)
    above: dict[int, tuple[str, int]] = {}  # By column: a merged cell's text, and its last row.
    for row in rows:
        above = {column: each for column, each in above.items() if each[1] >= row.number}
        filled = dict.fromkeys(uncomputed.get(row.number, ()), "#FORMULA!")
        for column, text in (filled | {column: each[0] for column, each in above.items()}).items():
            row.cells.extend([""] * (column + 1 - len(row.cells)))
            row.cells[column] = text
        above |= {column: (row.cell(column), last) for column, last in merged.get(row.number, ())}
        yield row


def _choose_sheet(path: Path, sheets: list[Any], settings: DataSettings) -> Any:
    if settings.sheet is not None:
        by_title = {sheet.title: sheet for sheet in sheets}
        if settings.sheet not in by_title:
            raise AfieldError(f"{path}: {unknown_name('sheet', settings.sheet, by_title)}")
        return by_title[settings.sheet]
    heads = {s: first_rows(_rows(path, s))[0] for s in sheets if s.sheet_state == "visible"}
    fitting = [s for s, head in heads.items() if any(header_score(r.cells, settings) for r in head)]
    if len(fitting) > 1:
        raise AfieldError(
            f"{path}: the sheets {listing(repr(sheet.title) for sheet in fitting)} all list "
            "images. Choose one with data.sheet=NAME, or join them into one."
        )
    fitting += [sheet for sheet, head in heads.items() if any(map(lists_image, head))]
    return next(iter(fitting + [sheet for sheet, head in heads.items() if head] + sheets))


def _rows(path: Path, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the rows short.
    cells_seen = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        cells_seen += len(cells)
        check_size(path, rows=number - 1, size=8 * cells_seen)
        texts = [_shown(cell) for cell in cells]
        # A formula that was dragged past the last row leaves rows of nothing but errors.
        if any(text and cell.data_type != "e" for text, cell in zip(texts, cells, strict=True)):
            yield Row(number, texts)


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str) and "_x" in value:
        from openpyxl.utils.escape import unescape

        return unescape(value)
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if cell.data_type == "n" and (digits := _FIXED_DIGITS.fullmatch(cell.number_format or "")):
        decimals = len(digits[2] or "")
        if round(value, decimals) == value:
            return f"{value:0{len(digits[0])}.{decimals}f}"
    return cell_text(value)
