"""Listing images that need no labels: files, folders, tables and pixels in memory."""

import logging
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from afield.data.catalogue import Columns, Entry
from afield.data.readers.archives import is_archive
from afield.data.readers.frames import as_list, is_table, read_columns
from afield.data.readers.listing import Listing
from afield.data.readers.manifests.formats import TABLE_SUFFIXES
from afield.data.readers.manifests.reader import read_manifest
from afield.data.readers.npz import is_npz, npz_columns
from afield.data.readers.patterns import select
from afield.data.readers.unpacking import unpacked
from afield.data.readers.walk import find_images
from afield.data.settings import DataSettings
from afield.data.stores import ColumnStore, FileStore
from afield.errors import AfieldError

log = logging.getLogger(__name__)

_DOMAIN = "images"


class Listed(NamedTuple):
    """An image, and its row and group if a table listed it. A file comes as a path."""

    image: Any
    columns: Columns | None = None
    group: str = ""


def read_tables(images: Any, settings: DataSettings) -> Any:
    """`images`, with each table that it is or lists read into a `Listing`, and archives unpacked.

    A table that came in with all of its folder, as by `photos/*`, is just a stray file.
    """
    if not isinstance(images, list | tuple):
        return _read(images, settings) if _is_manifest(images) or is_table(images) else images
    if not (tables := {Path(each) for each in images if _is_manifest(each)}):
        return images
    others = {Path(each) for each in images if isinstance(each, str | os.PathLike)} - tables
    whole = {
        folder
        for folder in {each.parent for each in tables} & {each.parent for each in others}
        if (others | tables).issuperset(folder.glob("[!.]*"))
    }
    return [
        _read(each, settings) if _is_manifest(each) and Path(each).parent not in whole else each
        for each in images
    ]


def list_images(images: Any) -> Iterator[Listed]:
    """Each image, one at a time: a folder is not listed before its first image is used."""
    images = read_tables(images, DataSettings())
    if hasattr(images, "iloc"):
        return map(_of_series, as_list(images), images.index)
    if _is_one(images):
        images = [images]
    if not isinstance(images, Iterable):
        raise AfieldError(f"Expected images or their paths, not {type(images).__name__}.")
    return chain.from_iterable(map(_listed_by, images))


def list_unlabelled(images: Any, settings: DataSettings) -> Listing:
    """All the images, in the order given."""
    images = read_tables(images, settings)
    if isinstance(images, Listing):
        return images
    listed = list(list_images(images))
    # An open file can be read only once.
    sources = [each.image.read() if hasattr(each.image, "read") else each.image for each in listed]
    paths = {row: os.fspath(each) for row, each in enumerate(sources) if isinstance(each, Path)}
    are_files = len(paths) == len(sources)
    entries = [
        Entry(
            _DOMAIN,
            "",
            paths[row].replace(os.sep, "/") if are_files else str(row),
            group=each.group,
            row=each.columns,
        )
        for row, each in enumerate(listed)
    ]
    sources = [paths.get(row, each) for row, each in enumerate(sources)]
    found = Listing(
        entries, FileStore("") if are_files else ColumnStore(sources.__getitem__, paths), []
    )
    for table in images if isinstance(images, list | tuple) else ():
        if isinstance(table, Listing):
            found.note_groups(table.group_kind, table.group_source)
    return found


def _read(table: Any, settings: DataSettings) -> Listing | Path:
    if is_table(table):
        found = read_columns(table, settings, labelled=False)
    elif is_archive(os.fspath(table)):
        return unpacked([Path(table)])
    elif is_npz(table):
        found = read_columns(npz_columns(Path(table), settings), settings, labelled=False)
    else:
        found = read_manifest(Path(table), settings, labelled=False)
    if isinstance(found.store, FileStore):
        select(found, "the table" if is_table(table) else table, settings)
    while found.problems:  # They are logged here because a stream has nowhere to keep them.
        log.warning("%s", found.problems.pop(0).message)
    return found


def _is_one(images: Any) -> bool:
    if isinstance(images, str | bytes | os.PathLike | Image.Image | Listing):
        return True
    # An array of one dimension is a column of paths or images.
    return getattr(images, "ndim", 4) in (0, 2, 3) or hasattr(images, "read")


def _is_manifest(item: Any) -> bool:
    """Whether this is a file that lists or holds images."""
    name = os.fspath(item) if isinstance(item, str | os.PathLike) else ""
    is_named = name.lower().endswith(TABLE_SUFFIXES) or is_archive(name) or is_npz(name)
    return is_named and os.path.isfile(name)  # noqa: PTH113


def _listed_by(item: Any) -> Iterable[Listed]:
    if isinstance(item, Listing):
        source = item.store.source
        return (Listed(_as_path(source("", e.key)), e.row, e.group) for e in item.entries)
    if isinstance(item, str | os.PathLike):
        return map(Listed, find_images([item]))
    return [Listed(item)]


def _of_series(image: Any, label: Any) -> Listed:
    columns = Columns()
    columns.index = label
    return Listed(_as_path(image), columns)


def _as_path(image: Any) -> Any:
    return Path(image) if isinstance(image, str | os.PathLike) else image
