"""From a site's labels to a new model: a refitted head, or a decision rule."""

import hashlib
from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from afield.adaptation import unknown
from afield.adaptation.estimates import Estimate
from afield.adaptation.new_classes import with_classes
from afield.adaptation.rules import SKIPPED, Targets, marks_of, threshold_table
from afield.adaptation.source import Source, adapted_model
from afield.adaptation.update import Update, update
from afield.errors import AfieldError, unknown_name
from afield.inference.metadata import ANOMALY
from afield.inference.predictor import Predictor
from afield.site.labels import LabelSet
from afield.site.store import Population, Store, Version
from afield.targets import Target

LABELS_FOR_NEW_CLASS = 3
_IMAGES_FOR_NOVELTY = 1000  # Their statistics take most of an update's time.


@dataclass(frozen=True)
class SiteUpdate:
    """What refitting the head gains at a site. Accuracies are balanced, and cross-validated.

    Attributes:
        before: The accuracy of the version that was current.
        advice: "use", "keep" or "label more". `reason` says why.
        measured: Whether the labels can tell. If not, the intervals span every possible value.
        labels: How many labels the head was fitted on.
        left_out: The labels that it does not learn: "none of these", and new classes with too few.
        unchanged: Whether the current version was fitted on these very labels.
        model: The new version's file. None for an estimate, which stores nothing.
        is_current: Whether the new version became the current one.
    """

    before: Estimate
    after: Estimate
    gain: Estimate
    advice: str
    reason: str
    measured: bool
    labels: int
    left_out: int
    skipped: int
    unchanged: bool
    model: Path | None = None
    model_id: str | None = None
    version: int | None = None
    is_current: bool = False

    def to_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        estimates = {name: vars(x) for name, x in values.items() if isinstance(x, Estimate)}
        return values | estimates | {"model": self.model and str(self.model)}


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The current version and one purpose's labels, read together. Fitting then holds no lock."""

    version: Version
    fitted: list[int]
    population: Population
    answers: LabelSet
    fingerprints: np.ndarray
    group_names: list[list[str]]

    @classmethod
    def read(cls, store: Store, purpose: str) -> "Snapshot":
        version, answers = store.current(), LabelSet.of(store, purpose, store.get("classes"))
        images = answers.column("image")
        return cls(
            *(version, store.fitted(version.number), store.population(), answers),
            *(store.fingerprints(images), [store.group_names(image) for image in images]),
        )

    @property
    def learnable(self) -> np.ndarray:
        """Which answers a head can be fitted on: those that name one of the model's classes."""
        known = self.answers.labels >= 0
        return np.asarray(known.any(axis=1)) if known.ndim == 2 else known

    @property
    def labels_digest(self) -> str:
        pairs = np.c_[self.answers.column("image"), self.answers.labels][self.learnable]
        return hashlib.sha256(pairs.astype("<i8").tobytes()).hexdigest()[:16]

    def seen_record(self, mask: np.ndarray) -> tuple[np.ndarray, list[str]]:
        names = [name for row in np.flatnonzero(mask) for name in self.group_names[row]]
        return self.fingerprints[mask], names


def matched(now: Snapshot, model: Predictor, grow: bool) -> tuple[Snapshot, Predictor]:
    """The labels as the model's classes. With `grow`, it gains those with enough labels."""
    if model.target.multi_label:
        return now, model
    if grow:
        counts = Counter(each.label for each in now.answers.samples if each.label)
        names = [name for name, count in counts.items() if count >= LABELS_FOR_NEW_CLASS]
        kept = [ANOMALY] * (model.metadata.is_detector and ANOMALY in counts)
        model = with_classes(model, [*sorted(names), *kept])
    return replace(now, answers=now.answers.for_classes(model.classes)), model


def refit(now: Snapshot, model: Predictor, features: np.ndarray) -> tuple[Update, SiteUpdate]:
    labelled, skipped = now.answers.take(now.learnable), now.answers.skipped
    rows, source = labelled.column("image"), Source.of(model)
    assert model.head is not None
    found = update(
        *(source, features, rows, labelled.labels),
        current=model.head,
        strata=now.population.strata,
        groups=now.population.groups,
        fair=labelled.column("random").astype(bool),
        seen=np.isin(rows, now.fitted),
        skipped=int(np.sum(skipped & now.answers.column("random"))),
        thresholds=model.metadata.thresholds,
    )
    return found, SiteUpdate(
        *(found.before, found.after, found.gain, found.advice, found.reason, found.measured),
        labels=len(rows),
        left_out=int(np.sum(~now.learnable & ~skipped)),
        skipped=int(skipped.sum()),
        unchanged=now.version.details.get("labels_digest") == now.labels_digest,
    )


def with_head(now: Snapshot, model: Predictor, found: Update, features: np.ndarray) -> Predictor:
    seen = model.metadata.seen.without("calibration").add(
        "adapting", *now.seen_record(now.learnable)
    )
    labelled = now.answers.take(now.learnable)
    rows = labelled.column("image")
    others = np.delete(np.arange(len(features)), rows)[:: -(-len(features) // _IMAGES_FOR_NOVELTY)]
    sample = features[np.append(rows, others)], labelled.labels
    return adapted_model(model, found.head, *sample, seen=seen, parent=now.version.model_id)


def thresholds(
    now: Snapshot, model: Predictor, features: np.ndarray, name: str
) -> list[dict[str, Any]]:
    if name not in model.classes:
        raise unknown_name("class", name, model.classes)
    answers, label = now.answers.take(~now.answers.skipped), model.classes.index(name)
    answers = answers.take(marks_of(answers.labels, label) >= 0)
    positive = marks_of(answers.labels, label) == 1
    if positive.all() or not positive.any():
        raise AfieldError(
            f"This needs calibration images of '{name}' and of other classes. Label more of them."
        )
    logits, groups = _logits(model, features, answers), answers.column("group")
    # As scores of 0 and 1, the plain predictions meet every threshold in the same way.
    present = replace(model.metadata, rule=None).target.present(logits)
    called = 1.0 * (Target().predict(logits) == label if present is None else present[:, label])
    plain = threshold_table(called, positive, groups)[0] | {"threshold": None}
    return [plain, *threshold_table(model.target.probabilities(logits)[:, label], positive, groups)]


def with_rule(now: Snapshot, model: Predictor, features: np.ndarray, targets: Targets) -> Predictor:
    answers = now.answers
    if answers.skipped.all() and targets.guarantees:
        raise AfieldError(
            "The site has no calibration labels. Label some in `afield site open`, or ask for "
            "images with the purpose 'calibration'."
        )
    labels, groups = answers.labels, answers.column("group")
    if not model.target.multi_label:
        labels = np.where(answers.skipped, SKIPPED, labels)
    probabilities = model.target.probabilities(_logits(model, features, answers))
    own = features[answers.column("image")]
    ruled = unknown.with_rule(model, own, probabilities, labels, groups, targets)
    used = now.seen_record(np.ones(len(labels), bool))
    seen = model.metadata.seen.without("calibration").add("calibration", *used)
    return model.derive(rule=ruled.rule, site_classes=ruled.site_classes, seen=seen)


def _logits(model: Predictor, features: np.ndarray, answers: LabelSet) -> np.ndarray:
    assert model.head is not None
    return model.head(features[answers.column("image")])
