"""A manifest as rows with their image files, for commands that need no labels."""

import os
from dataclasses import dataclass
from pathlib import Path

from afield.data.names import Part, part_within
from afield.data.readers.manifests.cells import data_rows
from afield.data.readers.manifests.columns import find_path_column, peeked
from afield.data.readers.manifests.entries import path_reader
from afield.data.readers.manifests.formats import TABLE_SUFFIXES, open_table
from afield.data.readers.manifests.paths import Wanted, locate
from afield.data.readers.manifests.table import COMPOUND, check_size, row_error
from afield.data.readers.patterns import nothing_selected, selector
from afield.data.settings import DataSettings
from afield.data.stores import FileStore
from afield.errors import AfieldError
from afield.files import PathLike


@dataclass(frozen=True)
class ImageTable:
    """A manifest's cells as typed, and per row a path that opens from the current folder.

    `path_column` is the position of the paths, or None if `data.path_template` built them.
    """

    columns: list[str]
    rows: list[list[str]]
    paths: list[str]
    path_column: int | None


def is_manifest(path: PathLike) -> bool:
    """Whether this is a file with the name of a table."""
    return os.fspath(path).lower().endswith(TABLE_SUFFIXES) and os.path.isfile(path)  # noqa: PTH113


def read_rows(path: PathLike, settings: DataSettings | None = None) -> ImageTable:
    """Read a manifest that need have no labels. A row whose file is missing stays."""
    path, settings = Path(path).expanduser(), settings or DataSettings()
    table = open_table(path, settings, every_column=True)
    head, every = peeked(data_rows(path, table))
    columns = find_path_column(path, table.header, settings, head)
    read_path = path_reader(path, table, columns, path.parent, settings)
    names = [name.strip() for name in table.header.cells]
    rows, typed, numbers, size = [], [], [], 0
    for row in every:
        cells = ["" if cell == COMPOUND else cell for cell in row.cells[: len(names)]]
        size += sum(map(len, cells)) + len(names)
        check_size(path, size=size)
        rows.append(cells + [""] * (len(names) - len(cells)))
        typed.append(read_path(row))
        numbers.append(row.number)
        if not typed[-1]:
            raise row_error(path, row.number, "the path is empty. Fill it in, or remove the row.")
    if not rows:
        raise AfieldError(f"{path} has a header but lists no images. Add a row per image.")
    parts = [part_within(path.stem) or Part.NONE] * len(rows)
    located = locate(path, Wanted(typed, numbers, parts), path.parent, settings)
    is_selected, store = selector(settings), FileStore(str(located.root))
    if not (kept := [place for place, key in enumerate(located.keys) if is_selected(key)]):
        raise nothing_selected(path, located.keys[0], settings)
    paths = [store.name("", located.keys[place]) for place in kept]
    return ImageTable(names, [rows[place] for place in kept], paths, columns.get("path"))
