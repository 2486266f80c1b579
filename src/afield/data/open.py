"""Opening whatever the user gave as DATA."""

import glob
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from afield.data.benchmarks.registry import (
    BENCHMARKS,
    READY_FOLDER,
    WORK_FOLDER,
    downloaded_copy,
    find_benchmark,
)
from afield.data.catalogue import Catalogue, build_catalogue
from afield.data.readers.archives import is_archive
from afield.data.readers.datasets import read_datasets
from afield.data.readers.folders import read_archives, read_folder
from afield.data.readers.frames import is_in_columns, read_columns
from afield.data.readers.groups import find_groups
from afield.data.readers.labels import relabel
from afield.data.readers.listing import Listing
from afield.data.readers.manifests.reader import read_manifest, read_manifests
from afield.data.readers.npz import is_npz, npz_columns
from afield.data.readers.patterns import apply_name_pattern, select
from afield.data.readers.unlabelled import list_unlabelled
from afield.data.settings import DataSettings
from afield.data.stores import FileStore, MapDataset
from afield.errors import AfieldError
from afield.files import PathLike

# Any stands for DataFrames and Hugging Face data sets, whose libraries need not be installed.
DataSource = PathLike | Mapping[str, MapDataset] | Any

_FORMS = "a folder domain/class/image, a zip or tar of one, a manifest file, or a benchmark's name"


def open_data(data: DataSource, settings: DataSettings) -> Catalogue:
    """Catalogue whatever DATA may be."""
    return catalogue_of(list_data(data, settings), settings)


def open_images(images: Any, settings: DataSettings) -> Catalogue:
    """Catalogue whatever `predict` takes, in the order given, with groups but without labels."""
    found = list_unlabelled(images, settings)
    where = os.fspath(images) if isinstance(images, str | os.PathLike) else "the images"
    if isinstance(found.store, FileStore):
        apply_name_pattern(found, where, settings, labelled=False)
    find_groups(found, where, settings)
    return catalogue_of(found, settings)


def catalogue_of(found: Listing, settings: DataSettings) -> Catalogue:
    """The catalogue of a listing, whose entries are put in the catalogue's order."""
    return replace(
        build_catalogue(
            found.entries,
            found.store,
            found.problems,
            exact_names=settings.exact_names,
            multi_label=found.multi_label,
        ),
        group_kind=found.group_kind,
        group_source=found.group_source,
        skipped=tuple(found.store.name("", key) for key in found.skipped),
    )


def list_data(data: DataSource, settings: DataSettings) -> Listing:
    """List the images of DATA, with the settings for paths and labels applied."""
    found, where = _read(data, settings), location_of(data) or "the data"
    if isinstance(found.store, FileStore):
        select(found, where, settings)
        apply_name_pattern(found, where, settings)
    relabel(found, where, settings)
    find_groups(found, where, settings)
    return found


def location_of(data: DataSource) -> str | None:
    """DATA as it would be typed on the command line. None for data that is held in memory."""
    paths: Any = data if isinstance(data, list | tuple) else [data]
    are_paths = paths and all(isinstance(path, str | os.PathLike) for path in paths)
    return ",".join(map(os.fspath, paths)) if are_paths else None


def absolute_location(typed: str) -> str:
    """The absolute path of a data folder, of manifests or of a downloaded benchmark."""
    return ",".join(str(path.absolute()) for path in _locate_all(typed))


def _read(data: Any, settings: DataSettings) -> Listing:
    if is_in_columns(data):
        return read_columns(data, settings)
    if isinstance(data, Mapping):
        return read_datasets(data, settings)
    if not (typed := location_of(data)):
        given = "empty" if isinstance(data, str) else f"a {type(data).__name__}"
        raise AfieldError(
            f"The data is {given}. Give {_FORMS}; or a DataFrame, a Hugging Face data set, a pair "
            "(images, labels), or a dict of PyTorch data sets by domain."
        )
    is_list = isinstance(data, list | tuple)
    paths = [_locate(os.fspath(each)) for each in data] if is_list else _locate_all(typed)
    if all(is_archive(path.name) and path.is_file() for path in paths):
        return read_archives(paths, settings)
    if is_list or len(paths) > 1:
        if folders := [path for path in paths if not path.is_file()]:
            raise AfieldError(
                f"Only manifests can be given together, and {folders[0]} is none. Give the folder "
                "that holds the domains, with data.include to choose among them."
            )
        if len(paths) > 1:
            return read_manifests(paths, settings)
    (path,) = paths
    if path.is_file() and is_npz(path):
        return read_columns(npz_columns(path, settings), settings)
    if path.is_file():
        return read_manifest(path, settings)
    if not path.is_dir():
        raise AfieldError(f"{path} is neither a file nor a folder. Give {_FORMS}.")
    with suppress(OSError):
        if (path / READY_FOLDER).exists() or [*path.iterdir()] == [path / WORK_FOLDER]:
            raise AfieldError(f"The download into {path} is not finished. Run it again to resume.")
    return read_folder(path, settings)


def _locate_all(typed: str) -> list[Path]:
    """The one path; or, if nothing has that name, those that commas join or a * matches."""
    if os.path.lexists(os.path.expanduser(typed)) or not {",", "*"} & set(typed):  # noqa: PTH111
        return [_locate(typed)]
    paths: list[Path] = []
    for each in filter(None, map(str.strip, typed.split(","))):
        matches = glob.glob(os.path.expanduser(each)) if "*" in each else []  # noqa: PTH111, PTH207
        paths += map(Path, sorted(matches)) if matches else [_locate(each)]
    return list(dict.fromkeys(paths)) or [_locate(typed)]


def _locate(typed: str) -> Path:
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 (Path's raises on an unknown user)
    try:
        path.stat()
    except (FileNotFoundError, ValueError):
        if benchmark := find_benchmark(typed):
            return downloaded_copy(benchmark)
        raise AfieldError(f"There is no {path}.{_suggestion(path)} Give {_FORMS}.") from None
    except OSError as error:
        raise AfieldError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
    return path


def _suggestion(path: Path) -> str:
    choices = dict(zip(BENCHMARKS, BENCHMARKS, strict=True)) if len(path.parts) == 1 else {}
    with suppress(OSError, ValueError):
        choices |= {sibling.name.lower(): str(sibling) for sibling in path.parent.iterdir()}
    nearest = get_close_matches(path.name.lower(), choices, n=1, cutoff=0.7)
    return f" Did you mean {choices[nearest[0]]}?" if nearest else ""
