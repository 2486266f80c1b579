"""Manifests in xlsx workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from afield.data.readers.manifests.columns import header_score
from afield.data.readers.manifests.header import find_table, first_rows, lists_image
from afield.data.readers.manifests.table import Manifest, Row, cell_text, check_size
from afield.data.settings import DataSettings
from afield.errors import AfieldError, first_line, listing, missing_extra, unknown_name

# A sheet's XML is about twice as long as the same rows in a CSV file.
_MARKUP_FACTOR = 2
_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?")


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
            f"{path} is a zip file but no xlsx workbook. If it holds images, unpack it and give "
            "the folder; if it is a spreadsheet, save it as xlsx or CSV."
        )
    markup = sum(member.file_size for member in members if "/media/" not in member.filename)
    check_size(path, size=markup // _MARKUP_FACTOR)
    try:
        import openpyxl
    except ImportError:
        raise missing_extra(f"Reading {path}", "openpyxl", "tables") from None
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions.
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        return list(_rows(path, _choose_sheet(path, book.worksheets, settings)))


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
        if any(texts):
            yield Row(number, texts)


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if cell.data_type == "n" and (digits := _FIXED_DIGITS.fullmatch(cell.number_format or "")):
        decimals = len(digits[2] or "")
        if round(value, decimals) == value:
            return f"{value:0{len(digits[0])}.{decimals}f}"
    return cell_text(value)
