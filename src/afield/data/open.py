"""Opening whatever the user gave as DATA."""

import os
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from afield.data.benchmarks.registry import (
    BENCHMARKS,
    READY_FOLDER,
    WORK_FOLDER,
    downloaded_copy,
    find_benchmark,
)
from afield.data.catalogue import Catalogue
from afield.data.readers.datasets import read_datasets
from afield.data.readers.folders import read_folder
from afield.data.readers.manifests.reader import read_manifest
from afield.data.settings import DataSettings
from afield.data.stores import MapDataset
from afield.errors import AfieldError
from afield.files import PathLike

DataSource = PathLike | Mapping[str, MapDataset]

_FORMS = "a folder domain/class/image, a manifest file, or a benchmark's name"


def open_data(data: DataSource, settings: DataSettings) -> Catalogue:
    """Catalogue a folder, a manifest, a downloaded benchmark, or a dict of data sets."""
    if isinstance(data, Mapping):
        return read_datasets(data, settings)
    if not isinstance(data, str | os.PathLike) or not os.fspath(data):
        given = "empty" if isinstance(data, str) else f"a {type(data).__name__}"
        raise AfieldError(f"The data is {given}. Give {_FORMS}, or a dict of data sets by domain.")
    path = _locate(os.fspath(data))
    if path.is_file():
        return read_manifest(path, settings)
    if not path.is_dir():
        raise AfieldError(f"{path} is neither a file nor a folder. Give {_FORMS}.")
    with suppress(OSError):
        if (path / READY_FOLDER).exists() or [*path.iterdir()] == [path / WORK_FOLDER]:
            raise AfieldError(f"The download into {path} is not finished. Run it again to resume.")
    return read_folder(path, settings)


def location_of(data: DataSource) -> str | None:
    """DATA as it would be typed on the command line. None for data that is held in memory."""
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None


def absolute_location(typed: str) -> str:
    """The absolute path of a data folder, a manifest or a downloaded benchmark."""
    return str(_locate(typed).absolute())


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
