"""`adapt` with labels: refit the head, tune the backbone if it helps, and measure the gain."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from afield.adaptation.head import Source, out_of_fold_logits
from afield.adaptation.images import SiteSample
from afield.adaptation.ridge import Head
from afield.errors import AfieldError, listing
from afield.inference.backends.torch import Classifier
from afield.inference.labelled import LabelledImages, file_digest
from afield.inference.scoring import predict_split
from afield.methods.contract import Method
from afield.metrics.calibration import fit_temperature
from afield.metrics.classification import paired_gain
from afield.metrics.folds import deal_folds, link
from afield.metrics.predictions import Predictions
from afield.training.few_shot import steps_for, tune_copy

UNLABELLED_IMAGES = 500
_FOLDS = 5
_LABELS_TO_TUNE, _PER_CLASS_TO_TUNE, _GOOD_ENOUGH = 100, 10, 0.9
_LABELS_FOR_TEMPERATURE = 20


@dataclass(frozen=True, eq=False)
class Adapted:
    """A model's new head, with the features of the site's images and the share of each class.

    Attributes:
        about: For the run's summary.
        digests: Those of the labelled files.
        tuned: If the backbone was tuned, the site's new features and their classes.
    """

    model: Classifier
    head: Head
    features: np.ndarray
    class_mix: np.ndarray
    about: dict[str, Any]
    digests: list[int] = field(default_factory=list)
    tuned: tuple[np.ndarray, np.ndarray] | None = None


@dataclass(frozen=True, eq=False)
class _Fitting:
    """The labelled images and their `units`, of which no two folds share one, and the others."""

    model: Classifier
    source: Source
    images: LabelledImages
    seen: Predictions
    units: np.ndarray
    unlabelled: np.ndarray
    mix: np.ndarray | None

    def head(self, rows: np.ndarray | slice = slice(None)) -> Head:
        seen = self.seen
        return self.source.refit(seen.features[rows], seen.labels[rows], self.unlabelled, self.mix)

    def out_of_fold(self, folds: np.ndarray) -> np.ndarray:
        known = self.seen.features, self.seen.labels
        return out_of_fold_logits(self.source, *known, folds, self.unlabelled, self.mix)

    def gain(self, before: np.ndarray, after: np.ndarray) -> dict[str, Any] | None:
        """From two sets of logits, on the images that both have."""
        rows = np.isfinite(before + after).all(axis=1)
        if not rows.any():
            return None
        truth = self.seen.labels[rows]
        old, new = (each[rows].argmax(axis=1) == truth for each in (before, after))
        return paired_gain(old, new, truth, self.units[rows] + 1)

    def tuned(self, rows: np.ndarray, advance: Any) -> Method:
        start = self.model.module  # Its head is set again in the end.
        set_head(start, self.head(rows))
        indices = self.seen.indices[rows]
        return tune_copy(start, self.model.temperature, self.images.loader, indices, advance)

    def predict(self, method: Method, rows: np.ndarray) -> Predictions:
        parts, loader = {"": self.seen.indices[rows]}, self.images.loader
        return predict_split(method, loader, parts, "Scoring", features=True, cached=False)[""]


def fit_labelled(
    model: Classifier,
    source: Source,
    images: LabelledImages,
    site: SiteSample,
    mix: np.ndarray | None,
    tune: bool | None,
) -> Adapted:
    warnings = []
    if len(unknown := images.unknown()):
        warnings.append(
            f"The model has no class {images.unknown_classes()}, so {len(unknown):,} label(s) went "
            f"unused. Its classes are {listing(model.classes)}; to add one, train again."
        )
    images = images.without(unknown)
    seen = Predictions.join(images.predict(model, "Reading the labels", features=True).values())
    digests = images.digests(seen.indices)
    others = ~np.isin([file_digest(path) or -1 for path in site.paths], digests)
    unlabelled, units = site.features[others], link(images.catalogue.groups[seen.indices], digests)
    mix = source.likely_mix(unlabelled) if mix is None else mix
    fitting = _Fitting(model, source, images, seen, units, unlabelled, mix)

    logits = fitting.out_of_fold(deal_folds(seen.labels, units, _FOLDS))
    before = source.head(seen.features)
    # An earlier tuning has seen some of these, and would flatter both sides.
    before[np.isin(digests, (source.card.adaptation or {}).get("tuned_on", []))] = np.nan
    scores, counts = fitting.gain(before, logits), np.bincount(seen.labels, None, len(before.T))
    if tune is None:
        enough = max(_LABELS_TO_TUNE, _PER_CLASS_TO_TUNE * int(np.count_nonzero(counts)))
        tune = len(units) >= enough and scores is not None and scores["after"] < _GOOD_ENOUGH
    head, features, tuned, tuning = fitting.head(), site.features, None, None
    if tune:
        method, tuned_logits, tuning = _try_tuning(fitting)
        if method is not None:
            model, logits = Classifier(method, model.card, str(model.device)), tuned_logits
            scores = fitting.gain(before, logits)
            features, own = model.embed(site.images), fitting.predict(method, units >= 0).features
            guessed = head(features[others]).argmax(axis=1)
            tuned = np.concatenate([own, features[others]]), np.append(seen.labels, guessed)

    if (scored := np.isfinite(logits).all(axis=1)).sum() >= _LABELS_FOR_TEMPERATURE:
        scaled = logits[scored] / model.temperature
        head = head.scaled(1 / fit_temperature(scaled, seen.labels[scored]))
    if missing := [name for name, count in zip(model.classes, counts, strict=True) if not count]:
        warnings.append(
            f"No image is labelled {listing(missing)}. The model keeps what it knew of "
            f"{'them' if missing[1:] else 'it'}, but nothing here checks that."
        )
    classes = len(np.unique(seen.labels[scored]))
    about = {
        "labels": dict(zip(model.classes, counts.tolist(), strict=True)),
        "cross_validation": scores,
        "outcome": _outcome(scores, classes, len(model.classes)),
        "tuned": tuned is not None,
        "tuning": tuning,
        "warnings": warnings,
    }
    shares = np.bincount(head(features).argmax(axis=1), None, len(counts)) / len(features)
    return Adapted(model, head, features, shares, about, digests[digests > 0].tolist(), tuned)


def _try_tuning(fitting: _Fitting) -> tuple[Method | None, np.ndarray, dict[str, Any] | None]:
    """The tuned model if it beats the head alone, its out-of-fold logits, and the comparison.

    Each fold costs a training, so there are two, and the head alone is given the same two.
    """
    folds = deal_folds(fitting.seen.labels, fitting.units, 2)
    alone, progress = fitting.out_of_fold(folds), fitting.images.loader.runtime.progress
    if not np.isfinite(alone).any():
        raise AfieldError(
            "--tune needs two labels of a class, from different groups if there are groups, to "
            "tell whether it helps. Label more images, or leave it out."
        )
    logits, halves = np.zeros_like(alone), [folds == fold for fold in (0, 1)]
    total = sum(steps_for(half.sum()) for half in halves)
    with progress.task("Trying whether tuning the backbone helps", total) as advance:
        for half in halves:
            logits[half] = fitting.predict(fitting.tuned(~half, advance), half).logits
    logits[np.isnan(alone)] = np.nan
    comparison = fitting.gain(alone, logits)
    if comparison is None or comparison["gain"] <= 0:
        return None, logits, comparison
    with progress.task("Tuning the backbone", steps_for(len(folds))) as advance:
        return fitting.tuned(folds >= 0, advance), logits, comparison


def _outcome(scores: dict[str, Any] | None, scored_classes: int, classes: int) -> str:
    if scores is None or scored_classes < 2:
        return "unmeasured"
    if scores["after"] <= 1 / classes + 1e-9:
        return "chance"
    if scores["gain"] <= 0:
        return "no gain"
    return "gain" if (ends := scores["interval"]["gain"]) and ends[0] > 0 else "unclear"


@torch.no_grad()
def set_head(method: Method, head: Head) -> None:
    method.head.weight.copy_(torch.from_numpy(head.weight))
    method.head.bias.copy_(torch.from_numpy(head.bias))
