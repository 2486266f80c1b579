"""Opening a manifest in any format as a table."""

from pathlib import Path

from afield.data.images.formats import HEADER_BYTES, looks_like_html, sniff_format
from afield.data.readers.manifests.excel import read_workbook
from afield.data.readers.manifests.exports import is_flat_label_studio, one_row_per_task
from afield.data.readers.manifests.parquet import PARQUET_START, read_parquet
from afield.data.readers.manifests.table import Manifest
from afield.data.readers.manifests.text import read_text_table
from afield.data.readers.manifests.voc import voc_table
from afield.data.readers.other_formats import refusal
from afield.data.settings import DataSettings
from afield.errors import AfieldError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".json", ".txt", ".xml")

_NOT_MANIFESTS = {
    b"\xd0\xcf\x11\xe0": "an xls or password-protected workbook. Save it as plain xlsx or CSV",
    b"\x1f\x8b": "a compressed file. Unpack it first",
}


def open_table(path: Path, settings: DataSettings, *, every_column: bool = False) -> Manifest:
    """The table in a file, whatever its name says. Unused columns may be empty unless asked for."""
    if cause := refusal(path.name):
        raise AfieldError(f"Cannot read {path}. {cause}")
    table = voc_table(path) or _by_content(path, settings, every_column)
    is_flat = is_flat_label_studio(table.header.cells)
    return one_row_per_task(table) if is_flat else table


def _by_content(path: Path, settings: DataSettings, every_column: bool) -> Manifest:
    try:
        with path.open("rb") as file:
            start = file.read(HEADER_BYTES)
    except OSError as error:
        raise AfieldError(f"Cannot read {path}: {error.strerror}.") from error
    if start.startswith(PARQUET_START):
        return read_parquet(path, settings, every_column)
    if start.startswith(b"PK\x03\x04"):
        return read_workbook(path, settings)
    if sniff_format(start):
        raise AfieldError(f"{path} is one image. Give a folder domain/class/image, or a manifest.")
    if looks_like_html(start):
        raise AfieldError(f"{path} is a web page. Download the manifest itself.")
    for signature, what in _NOT_MANIFESTS.items():
        if start.startswith(signature):
            raise AfieldError(f"{path} is {what}.")
    return read_text_table(path, settings)
