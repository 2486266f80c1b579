"""What `predict` takes as images: files, folders, tables and pixels in memory."""

import os
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from afield.data.readers.frames import as_list
from afield.data.readers.manifests.columns import find_path_column
from afield.data.readers.manifests.rows import ImageTable, is_manifest, read_rows
from afield.data.readers.manifests.table import Row
from afield.data.readers.walk import find_images
from afield.data.settings import DataSettings
from afield.errors import AfieldError, listing


class Columns(dict[str, Any]):
    """A table's row by column name. `index` is its label, if pandas gave it one."""

    index: Hashable = None


class Listed(NamedTuple):
    """An image, and its row if a table listed it. A file comes as a path."""

    image: Any
    columns: Columns | None = None


def expand_images(images: Any) -> Iterator[Any]:
    """Each image of what `predict` takes. Files come as paths."""
    return (each.image for each in list_images(images))


def list_images(images: Any) -> Iterator[Listed]:
    """`expand_images`, with the rows of manifests and DataFrames."""
    if hasattr(images, "column_names") or (hasattr(images, "columns") and hasattr(images, "shape")):
        return _of_frame(images)
    if hasattr(images, "iloc"):
        return _with_rows(as_list(images), ({} for _ in images), images.index)
    if _is_one(images := read_manifests(images, DataSettings())):
        images = [images]
    if not isinstance(images, Iterable):
        raise AfieldError(f"Expected images or their paths, not {type(images).__name__}.")
    return chain.from_iterable(map(_listed_by, images))


def read_manifests(images: Any, settings: DataSettings) -> Any:
    """`images`, with each manifest that it is or lists read by these settings.

    A table that came in with all of its folder, as by `photos/*`, is just a stray file.
    """
    if not isinstance(images, list | tuple):
        return read_rows(images, settings) if _is_manifest(images) else images
    if not (tables := {Path(each) for each in images if _is_manifest(each)}):
        return images
    others = {Path(each) for each in images if isinstance(each, str | os.PathLike)} - tables
    named = others | tables
    whole = {
        folder
        for folder in {each.parent for each in tables} & {each.parent for each in others}
        if named.issuperset(folder.glob("[!.]*"))
    }
    return [
        read_rows(each, settings) if _is_manifest(each) and Path(each).parent not in whole else each
        for each in images
    ]


def carried_columns(images: Iterable[Any]) -> list[str]:
    """The columns of all the manifests that `read_manifests` has read."""
    tables = (each for each in images if isinstance(each, ImageTable))
    return list(dict.fromkeys(chain.from_iterable(map(_column_names, tables))))


def _column_names(table: ImageTable) -> list[str]:
    """A table's header, with a name of its own for each column that is blank or repeated."""
    names: dict[str, None] = {}
    for position, name in enumerate(table.columns, 1):
        while not name or name in names:
            name = f"{name or 'column'}_{position}"
        names[name] = None
    return list(names)


def _is_one(images: Any) -> bool:
    if isinstance(images, str | bytes | os.PathLike | Image.Image | ImageTable):
        return True
    # An array of one dimension is a column of paths or images.
    return getattr(images, "ndim", 4) in (0, 2, 3) or hasattr(images, "read")


def _is_manifest(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and is_manifest(item)


def _listed_by(item: Any) -> Iterable[Listed]:
    if isinstance(item, ImageTable):
        names, rows = _column_names(item), zip(item.paths, item.rows, strict=True)
        return (Listed(Path(path), Columns(zip(names, row, strict=True))) for path, row in rows)
    if isinstance(item, str | os.PathLike):
        return map(Listed, find_images([item]))
    return [Listed(item)]


def _of_frame(frame: Any) -> Iterator[Listed]:
    """A DataFrame or a Hugging Face data set. Its images are found as a manifest's paths are."""
    keys = list(getattr(frame, "column_names", None) or frame.columns)
    if len(set(names := list(map(str, keys)))) < len(keys):
        raise AfieldError("The table has several columns of one name. Rename or drop them.")
    first = [x if isinstance(x, str) else "" for key in keys for x in islice(frame[key], 1)]
    try:
        found = find_path_column("the table", Row(0, names), DataSettings(), [Row(0, first)])
        chosen = keys[found["path"]]
    except (AfieldError, KeyError):
        raise AfieldError(
            f"It is not clear which of the columns {listing(names)} holds the images. "
            "Pass that column alone: predict(table[NAME])."
        ) from None
    kept = [key for key, text in zip(keys, first, strict=False) if key != chosen or text]
    values = {str(key): as_list(frame[key]) for key in kept}
    rows = ({name: each[row] for name, each in values.items()} for row in range(len(frame)))
    return _with_rows(frame[chosen], rows, getattr(frame, "index", range(len(frame))))


def _with_rows(
    images: Iterable[Any], rows: Iterable[dict], index: Iterable[Any]
) -> Iterator[Listed]:
    for image, row, label in zip(images, rows, index, strict=True):
        columns = Columns(row)
        columns.index = label
        yield Listed(Path(image) if isinstance(image, str | os.PathLike) else image, columns)
