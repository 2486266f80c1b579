"""Thresholds and scores for images with any number of labels. A label of −1 is not known."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from afield.metrics.classification import auroc_estimate, class_estimates
from afield.metrics.estimates import Estimate, number_groups

_LEAST_TO_FIT = 5  # Images with a label, and without it.
_CUTS, _BLUR = np.linspace(-7, 7, 141), 0.5  # In log-odds.


def fit_thresholds(logits: np.ndarray, labels: np.ndarray) -> tuple[float, ...]:
    """For each label, the probability from which it has the best F1; or 0.5 on too few images.

    Decisions are blurred, so that the threshold does not hang on a single image.
    """
    thresholds = []
    for scores, column in zip(logits.T, labels.T, strict=True):
        scores, truth, cut = scores[column >= 0], column[column >= 0] == 1, 0.0
        if min(truth.sum(), (~truth).sum()) >= _LEAST_TO_FIT and np.isfinite(scores).all():
            called = expit((scores - _CUTS[:, None]) / _BLUR)
            cut = _CUTS[np.argmax(called @ truth / (called.sum(axis=1) + truth.sum()))]
        thresholds.append(float(expit(cut)))
    return tuple(thresholds)


def multi_label_scores(
    labels: np.ndarray,
    present: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray,
    classes: Sequence[str],
    inflation: float = 1.0,
) -> dict[str, Any]:
    """As `classification_scores`, with `average_precision` and the accuracies.

    `accuracy` is the fraction of images whose known labels are all right. The others are means
    over the labels that some image has, each scored on the images for which it is known.
    """
    numbers, by_class = number_groups(groups), {}
    means = {"balanced_accuracy": "balanced", "macro_f1": "f1"}
    means |= {"auroc": "auroc", "average_precision": "average_precision"}
    parts: dict[str, list[Estimate]] = {name: [] for name in means}

    def summary(estimates: dict[str, Estimate | None]) -> dict[str, Any]:
        intervals = {name: x and x.interval(inflation) for name, x in estimates.items()}
        return {name: x and x.value for name, x in estimates.items()} | {"interval": intervals}

    for name, column, called, scores in zip(
        classes, labels.T, present.T, probabilities.T, strict=True
    ):
        positive, negative, called = column == 1, column == 0, called & (column >= 0)
        own = class_estimates(positive, called, numbers, negative)
        own |= dict.fromkeys(means.values())
        if positive.any():
            own["f1"] = Estimate.ratio(2 * (positive & called), 1 * positive + called, numbers)
            own["balanced"] = Estimate.mean(filter(None, (own["sensitivity"], own["specificity"])))
        if positive.any() and negative.any():
            own["auroc"] = auroc_estimate(positive, scores, numbers, negative)
            own["average_precision"] = average_precision(positive, negative, scores, numbers)
        for mean, key in means.items():
            parts[mean] += filter(None, [own[key]])
        counts = {"images": positive, "negatives": negative, "predicted": called}
        by_class[name] = {key: int(rows.sum()) for key, rows in counts.items()} | summary(own)
    right = ((present == labels) | (labels < 0)).all(axis=1)
    overall = {name: Estimate.mean(each) if each else None for name, each in parts.items()}
    overall["accuracy"] = Estimate.ratio(right, np.ones(len(right)), numbers)
    # Where no image has any label, all that can be measured is that none is given.
    overall["balanced_accuracy"] = overall["balanced_accuracy"] or overall["accuracy"]
    count = int(numbers.max()) + 1 if groups.any() else None
    return summary(overall) | {"groups": count, "by_class": by_class, "confusion": {}}


def average_precision(
    positive: np.ndarray, negative: np.ndarray, scores: np.ndarray, groups: np.ndarray
) -> Estimate:
    """The mean of the precision at each positive image's score.

    An image also moves the precision at every positive that it outranks, which adds to the error.
    """
    rank = np.unique(-np.nan_to_num(scores), return_inverse=True)[1]
    hits, known = np.bincount(rank, positive), np.bincount(rank, positive | negative)
    called = np.maximum(known.cumsum(), 1)
    precision = hits.cumsum() / called
    plain = Estimate.ratio(precision[rank] * positive, positive, groups)

    def from_here_down(values: np.ndarray) -> np.ndarray:
        return (hits * values / called)[::-1].cumsum()[::-1][rank] / hits.sum()

    moved = positive * from_here_down(1 - precision) - negative * from_here_down(precision)
    return replace(plain, influence=plain.influence + np.bincount(groups, moved))
