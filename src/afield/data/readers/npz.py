"""Images and labels as arrays in an .npz file, as MedMNIST and Keras keep them."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from afield.data.names import name_key, part_within, without_part
from afield.data.readers.frames import ColumnData, joined
from afield.data.readers.manifests.columns import likeliest_labels
from afield.data.readers.masks import is_named_as_mask
from afield.data.settings import DataSettings
from afield.errors import AfieldError, first_line, listing

MAX_GIB = 16
_CLASS_NAMES = {"classes", "classnames", "labelnames", "targetnames"}


def is_npz(path: Any) -> bool:
    """Whether this is the path of an .npz file."""
    return str(path).lower().endswith(".npz")


def npz_columns(path: Path, settings: DataSettings) -> ColumnData:
    """A column for each array with a value per image. A word such as `train` gives the split."""
    arrays = _load(path)
    classes: list[Any] = next(
        (a.tolist() for k, a in arrays.items() if name_key(k) in _CLASS_NAMES), []
    )
    by_part: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for key, array in arrays.items():
        if name_key(key) not in _CLASS_NAMES and array.ndim:
            part = part_within(key)
            by_part[part.name if part else ""][without_part(key).strip("_-. ") or key] = array
    tables = {
        part: _table(path, named, classes, settings)
        for part, named in by_part.items()
        if any(array.ndim > 2 for array in named.values())
    }
    if not tables:
        shapes = listing(f"{key} {array.shape}" for key, array in arrays.items())
        raise AfieldError(
            f"{path} has no array of images, whose shape is (images, height, width) or has "
            f"channels too. Its arrays are: {shapes}."
        )
    if "" in tables and len(tables) > 1:
        raise AfieldError(f"{path} has images both with and without a split in their array's name.")
    return tables[""] if "" in tables else joined(tables)


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_GIB * 2**30:
                raise AfieldError(
                    f"{path} is over the limit of {MAX_GIB} GiB for an .npz file, which is read "
                    "into memory. Save the images as files."
                )
        with np.load(path, allow_pickle=False) as file:
            return {key: each for key in file.files if isinstance(each := file[key], np.ndarray)}
    except (
        OSError,
        EOFError,
        ValueError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = f"{first_line(error)}. Write it again with numpy.savez"
        if "allow_pickle" in str(error):
            cause = "it has pickled objects, which can run code. Save arrays of numbers or strings"
        raise AfieldError(f"Cannot read {path}: {cause}.") from error


def _table(
    path: Path, arrays: dict[str, np.ndarray], classes: list[Any], settings: DataSettings
) -> ColumnData:
    candidates = [name for name, array in arrays.items() if array.ndim > 2]
    candidates = [n for n in candidates if not is_named_as_mask([n])] or candidates
    name = settings.path_column if settings.path_column in candidates else candidates[0]
    images = arrays[name]
    if images.ndim > 4 or (
        images.ndim == 4 and min(images.shape[1:]) > 4 and not settings.channels
    ):
        raise AfieldError(
            f"{path}: '{name}' has the shape {images.shape}, and afield does not read volumes. "
            "If one axis holds channels, choose up to three with data.channels."
        )
    others = {k: a for k, a in arrays.items() if a.ndim <= 2 and len(a) == len(images)}
    values: dict[str, Sequence[Any]] = {name: list(images)}
    for key, array in others.items():
        is_label = len(others) == 1 or likeliest_labels(list(others)) == (key,)
        cells = _labels(array, classes) if is_label else array.ravel().tolist()
        if len(cells) == len(images):
            cells = [c.decode(errors="replace") if isinstance(c, bytes) else c for c in cells]
            values["label" if key == "arr_1" else key] = cells
    return ColumnData(values, "arrays", name, source=path)


def _labels(array: np.ndarray, classes: list[Any]) -> list[Any]:
    """From numbers or names, or from a row of 0 and 1 for each image."""

    def named(value: Any) -> Any:
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        return classes[value] if isinstance(value, int) and 0 <= value < len(classes) else value

    if array.size == len(array):
        return list(map(named, array.ravel().tolist()))
    if array.dtype.kind not in "biuf" or not np.isin(array, (0, 1)).all():
        return []
    return [list(map(named, np.flatnonzero(row).tolist())) for row in array]
