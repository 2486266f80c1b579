"""A catalogue from a manifest."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from afield.data.catalogue import Catalogue, Entry, build_catalogue
from afield.data.images.formats import HEADER_BYTES, looks_like_html, sniff_format
from afield.data.names import Part, part_named, tidy
from afield.data.problems import Problem
from afield.data.readers.manifests.columns import NO_COLUMN, find_columns
from afield.data.readers.manifests.domains import domains_from_paths, merge_domain_spellings
from afield.data.readers.manifests.excel import read_workbook
from afield.data.readers.manifests.parquet import PARQUET_START, read_parquet
from afield.data.readers.manifests.table import (
    MAX_CELL_LENGTH,
    Manifest,
    Row,
    check_size,
    row_error,
)
from afield.data.readers.manifests.text import read_text_table
from afield.data.settings import DataSettings
from afield.data.stores import FileStore
from afield.errors import AfieldError

_NOT_MANIFESTS = {
    b"\xd0\xcf\x11\xe0": "an xls or password-protected workbook. Save it as plain xlsx or CSV",
    b"\x1f\x8b": "a compressed file. Unpack it first",
}
_PADDING = re.compile(r"^[\s\u200b]+|[\s\u200b]+$")
_IDLE_STEPS = re.compile(r"^(?:\./+)+|(?<=[^/]/)(?:\.?/)+")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9]+://")


def read_manifest(path: Path, settings: DataSettings) -> Catalogue:
    """Catalogue the images that a table or a list names."""
    store = FileStore(str(Path(settings.root).expanduser() if settings.root else path.parent))
    table = _read_table(path, settings)
    columns = find_columns(path, table.header, settings)
    entries = list(_entries(path, table, columns, store))
    if not entries:
        raise AfieldError(f"{path} has a header but lists no images. Add a row per image.")
    _check_root(path, entries, store)
    problems: list[Problem] = []
    if "domain" in columns:
        entries, problems = merge_domain_spellings(path, entries)
    elif settings.domain_column != NO_COLUMN:
        entries, problems = domains_from_paths(path, entries)
    return build_catalogue(entries, store, problems, exact_names=settings.exact_names)


def _read_table(path: Path, settings: DataSettings) -> Manifest:
    try:
        with path.open("rb") as file:
            start = file.read(HEADER_BYTES)
    except OSError as error:
        raise AfieldError(f"Cannot read {path}: {error.strerror}.") from error
    if start.startswith(PARQUET_START):
        return read_parquet(path, settings)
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


def _entries(
    path: Path, table: Manifest, columns: dict[str, int], store: FileStore
) -> Iterator[Entry]:
    header = [cell.strip() for cell in table.header.cells]
    width = max(position for position, name in enumerate(header, 1) if name)
    only_domain, size = tidy(path.stem), 0
    for count, row in enumerate(table.rows, 1):
        stripped = [cell.strip() for cell in row.cells]
        if not any(stripped) or stripped[:width] == header[:width]:  # Joined files repeat it.
            continue
        if any(stripped[len(header) :]):
            cause = (
                f"there are more cells than the {len(header)} columns. "
                "Put quotes around a cell that holds the separator."
            )
            raise row_error(path, row.number, cause)
        cells = {role: _cell(path, row, role, position) for role, position in columns.items()}
        size += sum(map(len, cells.values()))
        check_size(path, count, size)
        part = part_named(cells["split"]) if cells.get("split") else Part.NONE
        if part is None:
            cause = (
                f"the split '{cells['split']}' is not train, val or test. "
                f"Correct it, or ignore the column with data.split_column={NO_COLUMN}"
            )
            raise row_error(path, row.number, cause)
        if _URL.match(cells["path"]):
            cause = f"{cells['path']} is a URL. Download the images, and list their paths."
            raise row_error(path, row.number, cause)
        domain, label = sys.intern(cells.get("domain", only_domain)), sys.intern(cells["label"])
        # Merging two groups by mistake is cheap; splitting one leaks. pandas writes 12 as 12.0.
        group = cells.get("group", "").casefold().removesuffix(".0")
        yield Entry(domain, label, _key(cells["path"], store), part, group)


def _cell(path: Path, row: Row, role: str, position: int) -> str:
    text = row.cells[position].strip() if position < len(row.cells) else ""
    if len(text) > MAX_CELL_LENGTH:
        cause = f"the {role} is over the limit of {MAX_CELL_LENGTH} characters. Check the column."
        raise row_error(path, row.number, cause)
    if not text.isprintable():
        text = _PADDING.sub("", text)
        if any(character in text for character in "\0\r\n"):
            cause = f"the {role} is a list, a record or several lines. Give one plain value."
            raise row_error(path, row.number, cause)
        # A file's name need not be valid text.
        if role != "path" and re.search(r"[\udc80-\udcff]", text):
            cause = f"the {role} {text!r} has undecodable bytes. Retype it, or set data.encoding."
            raise row_error(path, row.number, cause)
    if not text and role in ("path", "label", "domain"):
        raise row_error(path, row.number, f"the {role} is empty. Fill it in, or remove the row.")
    return text if role == "path" else tidy(text)


def _key(typed: str, store: FileStore) -> str:
    key = _IDLE_STEPS.sub("", typed.replace("\\", "/"))
    if key.startswith("~/"):
        key = Path(key).expanduser().as_posix()
    if key.isascii():
        return key
    # macOS and Linux disagree on whether é is one character or two.
    forms = (key, unicodedata.normalize("NFC", key), unicodedata.normalize("NFD", key))
    return next((form for form in forms if _exists(form, store)), key)


def _exists(key: str, store: FileStore) -> bool:
    return os.path.exists(store.name("", key))  # noqa: PTH110 (Path.exists raises on bad names)


def _check_root(path: Path, entries: list[Entry], store: FileStore) -> None:
    if not any(_exists(entry.key, store) for entry in entries):
        raise AfieldError(
            f"None of the files that {path} lists exists; the first is "
            f"{store.name('', entries[0].key)}. Paths start from the manifest's folder: move it, "
            "or name the images' folder with --set data.root=FOLDER."
        )
