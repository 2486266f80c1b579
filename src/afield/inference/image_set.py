"""The images that a model is to score, labelled or not, before they are decoded."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from afield.config.options import Assignments, build_section, parse_assignments
from afield.data.catalogue import Catalogue
from afield.data.names import NO_LABELS, match_domains, name_key
from afield.data.open import DataSource, absolute_location, location_of, open_data, open_images
from afield.data.problems import condense
from afield.data.settings import LISTING_SETTINGS, READING_SETTINGS, DataSettings, data_settings
from afield.errors import AfieldError, listing
from afield.inference.metadata import anomaly_labels
from afield.inference.predictor import Predictor
from afield.seeds import stream
from afield.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Some images of a catalogue. Every array has a row for each.

    Attributes:
        ids: Each image's index in the catalogue.
        labels: Its index in the model's classes, or −1 if the model lacks its class. None for
            unlabelled images.
        warnings: What the reader found wrong with the data. They have been logged.
        max_unreadable: The fraction of the catalogue that may prove unreadable.
    """

    catalogue: Catalogue
    ids: np.ndarray
    labels: np.ndarray | None = None
    warnings: tuple[str, ...] = ()
    max_unreadable: float = 1.0

    @staticmethod
    def unlabelled(images: Any, set: Assignments = None) -> "ImageSet":
        """Anything that `predict` takes, in its order. No label or folder name is read."""
        catalogue = open_images(images, data_settings(set, "a list of images"))
        return ImageSet(catalogue, np.arange(len(catalogue)), None, _warn_of(catalogue))

    @staticmethod
    def labelled(
        model: Predictor,
        data: DataSource,
        *,
        domain: str | Sequence[str] | None = None,
        set: Assignments = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> "ImageSet":
        """DATA, or the named domains of it. `set` and, below it, `defaults` are `data.*` settings.

        The data that the model's run was trained on is read as that run read it.
        """
        given = parse_assignments(set)
        values = {**(defaults or {}), **_run_settings(model, data, given), **given}
        values["data.multi_label"] = "always" if model.target.multi_label else "never"
        settings = data_settings(values, "an evaluation")
        catalogue = open_data(data, settings)
        named = [domain] if isinstance(domain, str) else domain or catalogue.domains
        ids = np.concatenate([*map(catalogue.indices, match_domains(named, catalogue.domains))])
        labels = _labels(catalogue, model)[ids]
        images = ImageSet(catalogue, ids, labels, _warn_of(catalogue), settings.max_unreadable)
        if catalogue.multi_label:
            return replace(images, warnings=images.warnings + _unmatched_labels(images, model))
        if (labels < 0).all():
            raise AfieldError(
                f"None of the data's classes ({listing(images.unknown_classes)}) is one of the "
                f"model's ({listing(model.classes)}). Rename them, teach them to the model with "
                "`afield adapt --add-class NAME`, or use `afield predict`."
            )
        if model.metadata.is_detector and images.unknown_classes:
            log.info(f"Images of {listing(images.unknown_classes)} count as anomalies.")
        return images.for_model(model)

    def for_model(self, model: Predictor) -> "ImageSet":
        """The same labelled images, for a model that may have other classes."""
        labels = _labels(self.catalogue, model)[self.ids]
        if model.metadata.is_detector:
            labels = anomaly_labels(labels, model.classes)
        return ImageSet(self.catalogue, self.ids, labels, self.warnings, self.max_unreadable)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def names(self) -> list[str]:
        """A path that can be opened, or a description of an image that is held in memory."""
        return [self.catalogue.name(index) for index in self.ids.tolist()]

    @property
    def domains(self) -> np.ndarray:
        """Each image's index in `catalogue.domains`."""
        return self.catalogue.domain_ids[self.ids]

    @property
    def groups(self) -> np.ndarray:
        """A hash of each image's group, or 0 if it has none."""
        return self.catalogue.groups[self.ids]

    @property
    def unknown_classes(self) -> list[str]:
        """The classes of these images that the model lacks."""
        if self.labels is None or self.catalogue.multi_label:
            return []
        unknown = self.ids[self.labels < 0]
        return [self.catalogue.classes[c] for c in np.unique(self.catalogue.label_ids[unknown])]

    def take(self, rows: np.ndarray) -> Self:
        """The rows that a mask or an array of positions selects."""

        def part(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: column[rows] for name, column in value.items()}
            return value[rows] if isinstance(value, np.ndarray) else value

        return replace(self, **{x.name: part(getattr(self, x.name)) for x in fields(self)})

    def sample(self, count: int) -> Self:
        """At most `count` rows, in their order. The draw is random, and the same each time."""
        return self.take(np.sort(stream("image sample").permutation(len(self))[:count]))

    def by_domain(self) -> dict[str, Self]:
        domains, names = self.domains, self.catalogue.domains
        return {names[each]: self.take(domains == each) for each in dict.fromkeys(domains.tolist())}


def run_catalogue(run: Path) -> tuple[Catalogue, dict[str, Any]] | None:
    """A run's data, and `data` of its config.json. None if its sources cannot be found."""
    with suppress(AfieldError, KeyError, TypeError):  # A model file may stand alone.
        config = RunFolder(run).read_config()
        settings = build_section(DataSettings, "data", config["settings"]["data"])
        catalogue = open_data(config["data"]["absolute_location"], settings)
        if set(config["data"]["sources"]) <= set(catalogue.domains):
            return catalogue, config["data"]
    return None


def source_images(run: Path, count: int, rng: np.random.Generator) -> list[Any]:
    """A random sample of the files that a run trained on; none if they cannot be found."""
    if (found := run_catalogue(run)) is None:
        return []
    catalogue, data = found
    indices = rng.permutation(catalogue.indices_of(data["sources"]))
    return [catalogue.source(index) for index in indices[:count]]


def _labels(catalogue: Catalogue, model: Predictor) -> np.ndarray:
    labels = catalogue.labels_for(model.classes)
    if catalogue.multi_label:
        return labels
    # In afield's own tables, a quote keeps a spreadsheet from running a class such as "+".
    return np.where(labels < 0, catalogue.labels_for([f"'{x}" for x in model.classes]), labels)


def _unmatched_labels(images: ImageSet, model: Predictor) -> tuple[str, ...]:
    """Warnings of the labels that only the multi-label data has, or only the model."""
    given = [name for name in images.catalogue.classes if name != NO_LABELS]
    only_data, only_model = (
        [name for name in own if name_key(name) not in {*map(name_key, other)}]
        for own, other in ((given, model.classes), (model.classes, given))
    )
    if given and only_data == given:
        raise AfieldError(
            f"None of the data's labels ({listing(given)}) is one of the model's "
            f"({listing(model.classes)}). Rename them, or use `afield predict`."
        )
    warnings = [f"The model lacks {listing(only_data)}, which is not scored."] * bool(only_data)
    if only_model:
        warnings.append(f"The data never names {listing(only_model)}, so no image counts as that.")
    for warning in warnings:
        log.warning("%s", warning)
    return tuple(warnings)


def _warn_of(catalogue: Catalogue) -> tuple[str, ...]:
    messages = tuple(problem.message for problem in condense(catalogue.problems))
    for message in messages:
        log.warning("%s", message)
    return messages


def _run_settings(model: Predictor, data: DataSource, given: Mapping[str, Any]) -> dict[str, Any]:
    """The run's settings for reading its data, if `data` is that. Other data gets a warning."""
    if model.path is None or (typed := location_of(data)) is None:
        return {}
    try:
        config = RunFolder(model.path.parent).read_config()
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
