"""Listing images from columns in memory: a DataFrame, a Hugging Face data set, or sequences."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from afield.data.catalogue import Columns
from afield.data.images.arrays import is_array
from afield.data.names import part_named
from afield.data.readers.listing import Listing
from afield.data.readers.manifests.columns import find_path_column
from afield.data.readers.manifests.entries import read_entries, read_table
from afield.data.readers.manifests.reader import listing_of
from afield.data.readers.manifests.table import Manifest, Row, cell_text, check_size
from afield.data.settings import DataSettings
from afield.data.stores import ColumnStore, FileStore, Store
from afield.errors import AfieldError

_NAME = "the data"
_SEQUENCES = ("path", "label", "domain", "group")


@dataclass
class ColumnData:
    """Values by column, and the name of the one that holds images in place of paths, if any."""

    values: dict[str, Sequence[Any]]
    kind: str
    images: str | None = None
    skips_blanks: bool = False
    source: Path | str = _NAME

    def __len__(self) -> int:
        return len(next(iter(self.values.values()), ()))


class _LazyColumn(Sequence[Any]):
    """Values that are fetched one at a time, so that images stay where they are until needed."""

    def __init__(self, length: int, fetch: Callable[[int], Any]) -> None:
        self._length, self._fetch = length, fetch

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: Any) -> Any:
        return self._fetch(range(self._length)[row])


def is_in_columns(data: Any) -> bool:
    """Whether `data` is a table in memory, a dict of them, or a tuple (images, labels, ...)."""
    if isinstance(data, Mapping):
        return bool(data) and all(map(is_table, data.values()))
    if isinstance(data, tuple) and 2 <= len(data) <= len(_SEQUENCES):
        return hasattr(data[0], "__len__") and not isinstance(data[0], str | bytes)
    return is_table(data)


def read_columns(data: Any, settings: DataSettings, labelled: bool = True) -> Listing:
    """List such data by the rules for manifests. Paths start from the current folder."""
    if isinstance(data, Mapping):
        columns = joined({key: _columns_of(table, settings) for key, table in data.items()})
    else:
        columns = data if isinstance(data, ColumnData) else _columns_of(data, settings)
    if not len(columns) and not labelled:
        return Listing([], FileStore(""), [])
    if not len(columns):
        raise AfieldError("The data has no rows. Give one per image.")
    check_size(_NAME, rows=len(columns))
    header = Row(0, list(columns.values))
    table = Manifest(header, _rows(columns), columns.kind, columns.skips_blanks)
    name = columns.source.stem if isinstance(columns.source, Path) else "data"
    store: Store
    if columns.images is None:
        found = read_table(_NAME, table, Path(), settings, labelled=labelled)
        # Without a "./" in front, the paths in results can be joined to the user's own.
        store = FileStore("" if found.root == Path() else str(found.root))
    else:
        settings = replace(settings, path_column=columns.images, path_template=None)
        found = read_entries(columns.source, table, Path(), settings, labelled)
        store = ColumnStore(columns.values[columns.images].__getitem__, title=name)
    # The rows of a table in memory keep their types and their labels in the index.
    if hasattr(data, "iloc") or (not labelled and is_table(data)):
        own = set(map(str, getattr(data, "columns", columns.values))) - {columns.images}
        kept = {name: each for name, each in columns.values.items() if name in own and not labelled}
        index = list(getattr(data, "index", range(len(columns))))
        for place, row in enumerate(found.numbers):
            whole = Columns((name, values[row]) for name, values in kept.items())
            whole.index = index[row]
            found.entries[place] = found.entries[place]._replace(row=whole)
    return listing_of(found, store, name, settings, labelled)


def as_list(column: Any) -> list[Any]:
    """The values of a Series, an array or any sequence, by position. A missing one is None."""
    if hasattr(column, "isna"):
        return [None if gap else value for value, gap in zip(column, column.isna(), strict=True)]
    if hasattr(column, "tolist") and getattr(column, "ndim", 1) == 1:
        return column.tolist()
    return list(column)


def is_table(data: Any) -> bool:
    """Whether `data` is a DataFrame or a Hugging Face data set."""
    return _is_hugging_face(data) or (hasattr(data, "columns") and hasattr(data, "shape"))


def _is_hugging_face(data: Any) -> bool:
    return hasattr(data, "features") and hasattr(data, "cast_column")


def _columns_of(data: Any, settings: DataSettings) -> ColumnData:
    if _is_hugging_face(data):
        return _of_hugging_face(data, settings)
    if isinstance(data, tuple):
        named = {
            name: each for name, each in zip(_SEQUENCES, data, strict=False) if each is not None
        }
        columns = ColumnData(
            {name: _listed(name, each) for name, each in named.items()}, "sequences"
        )
        if len(lengths := {len(each) for each in columns.values.values()}) > 1:
            raise AfieldError(
                f"Images, labels, domains and groups must be equally many: {sorted(lengths)}."
            )
    else:
        if len(set(map(str, data.columns))) < len(data.columns):
            raise AfieldError("The DataFrame has several columns of one name. Rename or drop them.")
        index = getattr(data, "index", None)
        levels = filter(None, getattr(index, "names", ()))
        values = {str(name): as_list(index.get_level_values(name)) for name in levels}  # type: ignore[union-attr]
        values |= {str(name): as_list(data[name]) for name in data.columns}
        columns = ColumnData(dict(values), "a DataFrame")
    with_images = [
        name for name, each in columns.values.items() if len(each) and _is_image(each[0])
    ]
    columns.images = _image_column(columns, with_images, settings)
    return columns


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise AfieldError(f"The {name}s must be a sequence, not a {type(values).__name__}.")
    return as_list(values)


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image | bytes | io.IOBase) or (
        is_array(value) and value.ndim > 1
    )


def _image_column(
    columns: ColumnData, with_images: list[str], settings: DataSettings
) -> str | None:
    """Among columns of images, the one with a known name, or else the first."""
    if not with_images or settings.path_template:
        return None
    names = list(columns.values) if settings.path_column else with_images
    chosen = names[find_path_column(_NAME, Row(0, names), settings).get("path", 0)]
    return chosen if chosen in with_images else None


def _of_hugging_face(dataset: Any, settings: DataSettings) -> ColumnData:
    import datasets

    if not hasattr(dataset, "__len__"):
        raise AfieldError("A streamed data set has no length. Load it without streaming=True.")
    dataset = dataset.with_format(None)
    columns = ColumnData({}, "a Hugging Face data set")
    with_images = []
    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.Image):
            with_images.append(name)
            columns.values[name] = _undecoded(dataset, name)
        elif hasattr(names := getattr(feature, "feature", feature), "int2str"):
            columns.values[name] = [_class_name(names.names, each) for each in dataset[name]]
            columns.skips_blanks = True  # Test splits have -1 for a label.
        elif isinstance(feature, datasets.Value) and "binary" not in feature.dtype:
            columns.values[name] = list(dataset[name])
    columns.images = _image_column(columns, with_images, settings)
    for name in set(with_images) - {columns.images}:
        del columns.values[name]
    return columns


def _undecoded(dataset: Any, name: str) -> _LazyColumn:
    """A column's images as bytes or paths, so that afield decodes them as it does files."""
    import datasets
    from datasets.utils.file_utils import xopen

    stored = dataset.select_columns([name]).cast_column(name, datasets.Image(decode=False))

    def fetch(row: int) -> Any:
        image = stored[row][name]
        if image["bytes"] or "::" not in image["path"]:
            return image["bytes"] or image["path"]
        with xopen(image["path"], "rb") as file:  # As in zip://a.jpg::images.zip.
            return file.read()

    return _LazyColumn(len(stored), fetch)


def _class_name(names: list[str], label: Any) -> Any:
    if isinstance(label, list):
        return [names[each] for each in label]
    return None if label is None or label < 0 else names[label]


def joined(tables: Mapping[str, ColumnData]) -> ColumnData:
    """One table from several, whose keys are parts (train, test) or else domains."""
    each = list(tables.values())
    role = "split" if all(part_named(str(key)) for key in tables) else "domain"
    if len({columns.images for columns in each}) > 1:
        raise AfieldError("The tables hold their images in different columns. Name them alike.")
    owners = np.repeat(np.arange(len(each)), [len(columns) for columns in each]).tolist()
    starts = np.cumsum([0, *map(len, each)]).tolist()

    def column(name: str) -> _LazyColumn:
        def fetch(row: int) -> Any:
            values = each[owners[row]].values.get(name)
            return None if values is None else values[row - starts[owners[row]]]

        return _LazyColumn(len(owners), fetch)

    names = dict.fromkeys(name for columns in each for name in columns.values)
    keys = list(map(str, tables))
    values: dict[str, Sequence[Any]] = {name: column(name) for name in names}
    values[role] = [keys[owner] for owner in owners]
    skips_blanks = any(columns.skips_blanks for columns in each)
    return replace(each[0], values=values, skips_blanks=skips_blanks)


def _rows(columns: ColumnData) -> Iterator[Row]:
    """Rows as text. Images in memory are listed by their position, which messages count from 0."""
    for row in range(len(columns)):
        cells = (
            f"{row:010d}" if name == columns.images else _text(values[row])
            for name, values in columns.values.items()
        )
        yield Row(row, list(cells))


def _text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _is_image(value):
        return ""
    return cell_text(value.tolist() if hasattr(value, "tolist") else value)
