"""Opening whatever the user gave as DATA."""

import os
from collections.abc import Mapping
from pathlib import Path

from afield.data.catalogue import Catalogue
from afield.data.datasets import read_datasets
from afield.data.folders import read_folder
from afield.data.settings import DataSettings
from afield.data.stores import MapDataset
from afield.errors import AfieldError
from afield.files import PathLike

DataSource = PathLike | Mapping[str, MapDataset]


def open_data(data: DataSource, settings: DataSettings) -> Catalogue:
    """Catalogue a folder, a manifest, a downloaded benchmark, or a dict of data sets."""
    if isinstance(data, Mapping):
        return read_datasets(data, settings)
    if not isinstance(data, str | os.PathLike):
        raise AfieldError(f"Data cannot be a {type(data).__name__}.")
    path = Path(data).expanduser()
    if not path.is_dir():
        raise AfieldError(f"There is no folder {path}.")
    return read_folder(path, settings)
