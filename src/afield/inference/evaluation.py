"""A trained model's accuracy on labelled images, by domain and by class."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from afield.data.batches import CatalogueReader
from afield.data.catalogue import Catalogue
from afield.data.settings import DataSettings
from afield.data.sources import DataSource, open_data
from afield.errors import AfieldError, listing
from afield.files import PathLike
from afield.inference.classifier import Classifier, load
from afield.options import Assignments, build_section, parse_assignments
from afield.training.feed import Feed
from afield.training.progress import Progress
from afield.training.scoring import Answers, answer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """Every field is by domain. Balanced accuracy is the mean of the classes' accuracies."""

    accuracy: dict[str, float]
    balanced_accuracy: dict[str, float]
    class_accuracy: dict[str, dict[str, float]]
    images: dict[str, int]

    @classmethod
    def of(cls, answers: Mapping[str, Answers], catalogue: Catalogue) -> "Evaluation":
        by_class = {domain: _class_accuracy(each, catalogue) for domain, each in answers.items()}
        return cls(
            accuracy={domain: each.accuracy for domain, each in answers.items()},
            balanced_accuracy={domain: fmean(each.values()) for domain, each in by_class.items()},
            class_accuracy=by_class,
            images={domain: len(each.indices) for domain, each in answers.items()},
        )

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

    `set` takes `data.*` settings, and `options` are those of `load`. An image of a class that the
    model lacks counts as wrong.
    """
    values = parse_assignments(set)
    if foreign := [key for key in values if not key.startswith("data.")]:
        raise AfieldError(f"Only data.* settings apply to an evaluation, not {listing(foreign)}.")
    values = {key.removeprefix("data."): value for key, value in values.items()}
    settings = build_section(DataSettings, "data", values)
    catalogue = open_data(data, settings)
    domains = [domain] if isinstance(domain, str) else domain or catalogue.domains
    parts = {name: catalogue.indices(name) for name in domains}

    model = run if isinstance(run, Classifier) else load(run, **options)
    labels = catalogue.labels_for(model.classes)
    _check_classes(catalogue, catalogue.indices_of(domains), labels, model)
    preprocessing = model.preprocessing
    if "intensity" in values:
        preprocessing = replace(preprocessing, intensity=settings.intensity)
    reader = CatalogueReader(catalogue, preprocessing, settings.max_unreadable)
    feed = Feed(reader, labels, model.module.backbone.spec, model.device)
    answers = answer(model.module, feed, parts, Progress(progress), "Evaluating")
    if unread := [name for name in parts if name not in answers]:
        raise AfieldError(f"No image of {listing(unread)} can be read. `afield check` says why.")
    return Evaluation.of(answers, catalogue)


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


def _class_accuracy(answers: Answers, catalogue: Catalogue) -> dict[str, float]:
    truth = catalogue.label_ids[answers.indices]
    counts = np.bincount(truth)
    right = np.bincount(truth, weights=answers.labels == answers.predicted)
    return {catalogue.classes[i]: float(right[i] / counts[i]) for i in np.flatnonzero(counts)}
