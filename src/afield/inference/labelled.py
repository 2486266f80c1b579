"""Labelled images, opened for a trained model to score."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from afield.config.options import Assignments, parse_assignments
from afield.data.catalogue import Catalogue
from afield.data.loading.reader import CatalogueReader
from afield.data.names import match_domains
from afield.data.open import DataSource, absolute_location, location_of, open_data
from afield.data.settings import LISTING_SETTINGS, READING_SETTINGS, DataSettings, data_settings
from afield.errors import AfieldError, listing
from afield.files import read_json_object
from afield.inference.predictor import Predictor
from afield.inference.scoring import Loader, predict_split
from afield.metrics.predictions import Predictions
from afield.progress import Progress
from afield.runtime.context import Runtime
from afield.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledImages:
    """`parts` has the images of each chosen domain, as indices into the loader's catalogue."""

    loader: Loader
    parts: dict[str, np.ndarray]

    @classmethod
    def open(
        cls,
        model: Predictor,
        data: DataSource,
        *,
        domain: str | Sequence[str] | None = None,
        set: Assignments = None,
        defaults: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> "LabelledImages":
        """`set` and, below it, `defaults` are `data.*` settings."""
        given = parse_assignments(set)
        values = {**(defaults or {}), **_way_of_reading(model, data, given), **given}
        settings = data_settings(values, "an evaluation")
        catalogue = open_data(data, settings)
        named = [domain] if isinstance(domain, str) else domain or catalogue.domains
        parts = {name: catalogue.indices(name) for name in match_domains(named, catalogue.domains)}
        labels = catalogue.labels_for(model.classes)
        # In afield's own tables, a quote keeps a spreadsheet from running a class such as "+".
        quoted = catalogue.labels_for([f"'{name}" for name in model.classes])
        labels = np.where(labels < 0, quoted, labels)
        preprocessing = model.preprocessing
        if "data.intensity" in given:
            preprocessing = replace(preprocessing, intensity=settings.intensity)
        if "data.channels" in given:
            preprocessing = replace(preprocessing, channels=settings.channels)
        reader = CatalogueReader(catalogue, preprocessing, settings.max_unreadable)
        runtime = Runtime(getattr(model, "device", torch.device("cpu")), Progress(progress))
        images = cls(Loader(reader, labels, runtime), parts)
        if (labels[images.indices] < 0).all():
            raise AfieldError(
                f"None of the data's classes ({images.unknown_classes()}) is one of the model's "
                f"({listing(model.classes)}). Name the classes alike, or use `afield predict`."
            )
        return images

    @property
    def catalogue(self) -> Catalogue:
        return self.loader.reader.catalogue

    @property
    def indices(self) -> np.ndarray:
        return np.concatenate(list(self.parts.values()))

    def unknown(self) -> np.ndarray:
        """The images whose class the model lacks."""
        return self.indices[self.loader.labels[self.indices] < 0]

    def unknown_classes(self) -> str:
        own = np.unique(self.catalogue.label_ids[self.unknown()])
        return listing(self.catalogue.classes[label] for label in own)

    def without(self, indices: np.ndarray) -> "LabelledImages":
        parts = {name: np.setdiff1d(part, indices) for name, part in self.parts.items()}
        return replace(self, parts={name: part for name, part in parts.items() if len(part)})

    def predict(
        self, model: Predictor, title: str, *, features: bool = False
    ) -> dict[str, Predictions]:
        """By domain, the predictions after the model's temperature."""
        found = predict_split(model, self.loader, self.parts, title, features=features)
        if unread := [name for name in self.parts if name not in found]:
            raise AfieldError(
                f"No image of {listing(unread)} can be read. `afield check` says why."
            )
        return {name: each.with_temperature(model.temperature) for name, each in found.items()}

    def digests(self, indices: np.ndarray) -> np.ndarray:
        return np.array([file_digest(self.catalogue.name(i)) for i in indices.tolist()], np.int64)

    def among(self, digests: Sequence[int] | None) -> np.ndarray:
        """The images that are copies of those with these digests."""
        indices = self.indices if digests else self.indices[:0]
        return indices[np.isin(self.digests(indices), [each for each in digests or () if each])]


def file_digest(path: str | None) -> int:
    """48 bits of a hash of a file, by which a model knows what it was fitted on. 0 for no file."""
    if path and os.path.isfile(path):  # noqa: PTH113 (Path's raises on bad names)
        with suppress(OSError), Path(path).open("rb") as file:
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:6])
    return 0


def _way_of_reading(model: Predictor, data: DataSource, given: Mapping[str, Any]) -> dict[str, Any]:
    """The run's settings for reading its data, if `data` is that. Other data gets a warning."""
    if model.path is None or (typed := location_of(data)) is None:
        return {}
    try:
        config = read_json_object(RunFolder(model.path.parent).config)
        stored, location = config["settings"]["data"], config["data"]["absolute_location"]
    except (AfieldError, KeyError, TypeError):  # A model file may stand alone.
        return {}

    def own(names: Sequence[str]) -> dict[str, Any]:
        return {
            f"data.{name}": stored[name]
            for name in names
            if stored.get(name) not in (None, [], getattr(DataSettings, name))
            and f"data.{name}" not in given
        }

    if location and Path(location).resolve() == Path(absolute_location(typed)).resolve():
        return own(LISTING_SETTINGS)
    if reading := own(READING_SETTINGS):
        how = listing(f"{key}={value}" for key, value in reading.items())
        log.warning(f"The run read its data with {how}. Pass that by --set if it applies here too.")
    return {}
