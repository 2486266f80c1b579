"""The figures of an acceptance test, by scikit-learn, with intervals that resample groups."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import coo_array

from afield.metrics.intervals import resampled_interval, wilson_interval
from afield.seeds import stream

_REPLICATES = 400
# Beyond this, units share their weights at random, which leaves the variance of a sum as it is.
_MOST_UNITS = 5000

Interval = tuple[float, float] | None


class Resampler:
    """A Bayesian bootstrap over groups: random weights, so that no replicate loses a class.

    Images of group 0 have none, and each is a unit of its own.
    """

    def __init__(self, groups: np.ndarray) -> None:
        self.grouped = bool(groups.any())
        self.units = np.unique(groups, return_inverse=True)[1]
        alone = groups == 0
        self.units[alone] = self.units.max() + 1 + np.arange(alone.sum())
        self.count = len(np.unique(self.units))
        rng = stream("bootstrap")
        self._slots = rng.permutation(self.units.max() + 1)[self.units] % _MOST_UNITS
        self._weights = rng.exponential(size=(self._slots.max() + 1, _REPLICATES))

    def sums(self, values: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
        """Columns × replicates: the weighted sums of the images' values in each column."""
        shape = width, len(self._weights)
        return coo_array((values.astype(float), (columns, self._slots)), shape) @ self._weights

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.sums(values, np.zeros(len(values), int), 1)[0]

    def proportion(self, hits: np.ndarray, among: np.ndarray) -> Interval:
        """The interval of the share of the images `among` that are `hits`."""
        if not (count := int(among.sum())):
            return None
        value = float(hits[among].mean())
        if not self.grouped:
            return wilson_interval(value, count)
        replicates = self.total(hits & among) / self.total(among)
        return resampled_interval(value, replicates, len(np.unique(self.units[among])), count)

    def balanced(self, right: np.ndarray, truth: np.ndarray) -> tuple[float, np.ndarray, Interval]:
        """The mean of the classes' accuracies, its replicates and its interval."""
        _, rows, sizes = np.unique(truth, return_inverse=True, return_counts=True)
        value = float(np.mean(np.bincount(rows, right) / sizes))
        hits, images = (self.sums(each, rows, len(sizes)) for each in (right, np.ones(len(rows))))
        replicates, most = (hits / images).mean(axis=0), len(sizes) ** 2 / np.sum(1 / sizes)
        return value, replicates, resampled_interval(value, replicates, self.count, most)


def classification_scores(
    truth: np.ndarray,
    answers: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray,
    classes: Sequence[str],
) -> dict[str, Any]:
    """`macro_f1`, `auroc`, `interval`, `by_class` and `confusion` of one domain.

    `classes` may go on past the columns of `probabilities`, with those that the model lacks.
    Means are over the classes that the images have. What is undefined is None.
    """
    from sklearn.metrics import f1_score

    resampler, right, present = Resampler(groups), truth == answers, np.unique(truth)
    macro_f1 = float(f1_score(truth, answers, labels=present, average="macro", zero_division=0))
    ones, width = np.ones(len(truth)), len(classes)
    named = resampler.sums(ones, truth, width) + resampler.sums(ones, answers, width)
    f1_replicates = (2 * resampler.sums(right, truth, width)[present] / named[present]).mean(axis=0)

    aurocs, influence, by_class = {}, np.zeros(len(truth)), {}
    for label in np.union1d(present, answers).tolist():
        own, called = truth == label, answers == label
        if 0 < own.sum() < len(own) and label < probabilities.shape[1]:
            aurocs[label], each = _auroc(own, probabilities[:, label])
            influence += each
        shares = {"sensitivity": (called, own), "specificity": (~called, ~own)}
        shares["precision"] = own, called
        by_class[classes[label]] = {
            "images": int(own.sum()),
            **{name: _share(*pair) for name, pair in shares.items()},
            "auroc": aurocs.get(label),
            "interval": {name: resampler.proportion(*pair) for name, pair in shares.items()},
        }
    auroc, auroc_interval = None, None
    if aurocs:
        auroc, replicates = float(np.mean([*aurocs.values()])), resampler.total(influence)
        # A perfect ranking is worth no more than the images of the rarer side.
        most = math.inf if 0 < auroc < 1 else len(truth) - int(np.bincount(truth).max())
        auroc_interval = resampled_interval(auroc, replicates / len(aurocs), resampler.count, most)

    confusion: dict[str, dict[str, int]] = {}
    for cell, count in zip(*np.unique(truth * width + answers, return_counts=True), strict=True):
        confusion.setdefault(classes[cell // width], {})[classes[cell % width]] = int(count)
    return {
        "macro_f1": macro_f1,
        "auroc": auroc,
        "interval": {
            "accuracy": resampler.proportion(right, ones > 0),
            "balanced_accuracy": resampler.balanced(right, truth)[2],
            "macro_f1": resampled_interval(macro_f1, f1_replicates, resampler.count, len(truth)),
            "auroc": auroc_interval,
        },
        "groups": resampler.count if resampler.grouped else None,
        "by_class": by_class,
        "confusion": confusion,
    }


def paired_gain(
    before: np.ndarray, after: np.ndarray, truth: np.ndarray, groups: np.ndarray
) -> dict[str, Any]:
    """The balanced accuracy of two models that were right on these images, and the difference."""
    from scipy.special import stdtrit

    resampler = Resampler(groups)
    (old, olds, old_interval), (new, news, new_interval) = (
        resampler.balanced(right, truth) for right in (before, after)
    )
    interval = None
    if (units := resampler.count) > 1:
        # As if they had also disagreed once each way (Bonett and Price, 2012): never a point.
        variance = np.var(news - olds) * units / (units - 1) + 2 / (units + 2) ** 2
        reach = float(stdtrit(units - 1, 0.975) * np.sqrt(variance))
        interval = max(new - old - reach, -1.0), min(new - old + reach, 1.0)
    return {
        "images": len(truth),
        "before": old,
        "after": new,
        "gain": new - old,
        "interval": {"before": old_interval, "after": new_interval, "gain": interval},
    }


def _share(hits: np.ndarray, among: np.ndarray) -> float | None:
    return float(hits[among].mean()) if among.any() else None


def _auroc(positive: np.ndarray, scores: np.ndarray) -> tuple[float, np.ndarray]:
    """The area, and each image's influence on it (DeLong), which spares ranking each replicate."""
    from sklearn.metrics import roc_auc_score

    scores, influence = np.nan_to_num(scores), np.zeros(len(scores))
    area = float(roc_auc_score(positive, scores))
    for side, sign in ((positive, 1), (~positive, -1)):
        own, others = sign * scores[side], np.sort(sign * scores[~side])
        beaten = np.searchsorted(others, own) + np.searchsorted(others, own, "right")
        influence[side] = (beaten / (2 * len(others)) - area) / len(own)
    return area, influence
