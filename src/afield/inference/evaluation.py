"""A trained model's accuracy on labelled images, by domain and by class."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.loading.reader import CatalogueReader
from afield.data.names import match_domains
from afield.data.open import DataSource, absolute_location, location_of, open_data
from afield.data.settings import READING_SETTINGS, DataSettings, data_settings
from afield.errors import AfieldError, listing
from afield.files import PathLike, read_json_object
from afield.inference.classifier import Classifier, load
from afield.inference.scoring import Loader, predict_split
from afield.metrics import scores
from afield.metrics.predictions import Predictions
from afield.options import Assignments, parse_assignments
from afield.progress import Progress
from afield.run_folder import RunFolder
from afield.runtime.context import Runtime

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on labelled images. Every field is by domain.

    Attributes:
        balanced_accuracy: The mean of the classes' accuracies.
        calibration_error: The expected gap between confidence and accuracy, over ten bins.
        commonest_class: Its `label` and `share`, which always guessing it would score.
        commonest_answer: Its `label`, its `share` of the answers, and the `share_of_other_classes`
            that were given it.
    """

    accuracy: dict[str, float]
    balanced_accuracy: dict[str, float]
    class_accuracy: dict[str, dict[str, float]]
    images: dict[str, int]
    calibration_error: dict[str, float]
    commonest_class: dict[str, dict[str, Any]]
    commonest_answer: dict[str, dict[str, Any]]

    @classmethod
    def of(
        cls, answers: Mapping[str, Predictions], catalogue: Catalogue, classes: Sequence[str]
    ) -> "Evaluation":
        rows = {domain: _scores(each, catalogue, classes) for domain, each in answers.items()}
        names = [field.name for field in fields(cls)]
        return cls(**{name: {domain: row[name] for domain, row in rows.items()} for name in names})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def evaluate(
    run: PathLike | Classifier,
    data: DataSource,
    *,
    domain: str | Sequence[str] | None = None,
    set: Assignments = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Score a model on every image of `data`, or of the named domains.

    `set` takes `data.*` settings; the run's own data is read as the run read it. `options` are
    those of `load`. An image of a class that the model lacks counts as wrong.
    """
    model = run if isinstance(run, Classifier) else load(run, **options)
    given = parse_assignments(set)
    settings = data_settings(_way_of_reading(model, data, given) | given, "an evaluation")
    catalogue = open_data(data, settings)
    named = [domain] if isinstance(domain, str) else domain or catalogue.domains
    domains = match_domains(named, catalogue.domains)
    parts = {name: catalogue.indices(name) for name in domains}
    labels = catalogue.labels_for(model.classes)
    _check_classes(catalogue, catalogue.indices_of(domains), labels, model)
    preprocessing = model.preprocessing
    if "data.intensity" in given:
        preprocessing = replace(preprocessing, intensity=settings.intensity)
    if "data.channels" in given:
        preprocessing = replace(preprocessing, channels=settings.channels)
    reader = CatalogueReader(catalogue, preprocessing, settings.max_unreadable)
    loader = Loader(reader, labels, Runtime(model.device, Progress(progress)))
    found = predict_split(model.module, loader, parts, "Evaluating")
    answers = {name: each.with_temperature(model.temperature) for name, each in found.items()}
    if unread := [name for name in parts if name not in answers]:
        raise AfieldError(f"No image of {listing(unread)} can be read. `afield check` says why.")
    return Evaluation.of(answers, catalogue, model.classes)


def _way_of_reading(
    model: Classifier, data: DataSource, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The run's settings for reading its data, if `data` is that. Other data gets a warning."""
    if model.path is None or (typed := location_of(data)) is None:
        return {}
    try:
        config = read_json_object(RunFolder(model.path.parent).config)
        stored, location = config["settings"]["data"], config["data"]["absolute_location"]
    except (AfieldError, KeyError, TypeError):  # A model file may stand alone.
        return {}
    own = {
        f"data.{name}": stored[name]
        for name in READING_SETTINGS
        if stored.get(name) not in (None, [], getattr(DataSettings, name))
        and f"data.{name}" not in given
    }
    if location and Path(location).resolve() == Path(absolute_location(typed)).resolve():
        return own
    if own:
        how = listing(f"{key}={value}" for key, value in own.items())
        log.warning(f"The run read its data with {how}. Pass that by --set if it applies here too.")
    return {}


def _check_classes(
    catalogue: Catalogue, indices: np.ndarray, labels: np.ndarray, model: Classifier
) -> None:
    unknown = indices[labels[indices] < 0]
    names = listing(catalogue.classes[label] for label in np.unique(catalogue.label_ids[unknown]))
    if len(unknown) == len(indices):
        raise AfieldError(
            f"None of the data's classes ({names}) is one of the model's "
            f"({listing(model.classes)}). Name the classes alike, or use `afield predict`."
        )
    if len(unknown):
        log.warning(f"The model lacks {names}, so {len(unknown):,} image(s) count as wrong.")


def _scores(answers: Predictions, catalogue: Catalogue, classes: Sequence[str]) -> dict[str, Any]:
    """One domain's value of each field of `Evaluation`."""
    truth = catalogue.label_ids[answers.indices]
    recalls = scores.class_accuracy(answers, truth)
    return {
        "accuracy": scores.accuracy(answers),
        "balanced_accuracy": scores.balanced_accuracy(answers, truth),
        "class_accuracy": {catalogue.classes[label]: each for label, each in recalls.items()},
        "images": len(truth),
        "calibration_error": scores.calibration_error(answers),
        "commonest_class": _commonest(truth, catalogue.classes),
        "commonest_answer": _commonest_answer(answers, classes),
    }


def _commonest(labels: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    counts = np.bincount(labels)
    return {"label": names[int(counts.argmax())], "share": float(counts.max() / len(labels))}


def _commonest_answer(answers: Predictions, classes: Sequence[str]) -> dict[str, Any]:
    found = _commonest(answers.predicted, classes)
    label = classes.index(found["label"])
    given = answers.predicted[answers.labels != label] == label
    return found | {"share_of_other_classes": float(given.mean()) if len(given) else 0.0}
