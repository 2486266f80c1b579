"""Balanced accuracy and paired gains, with intervals, from a few labels of unequal weight.

In a stratified draw, a rare class's misses lie in a large stratum, of which few images are drawn.
`metrics.estimates` would take the class's weights from its labelled images alone, and cover 84% of
the time where these intervals allow for a miss that was not drawn.
"""

from dataclasses import dataclass

import numpy as np

Z_95 = 1.959964
# Until there are this many labels, or ten a class, a class with none may still be at the site.
_LABELS_TO_RULE_OUT = 150
_UNSEEN_DEVIATION = 0.3
_IMAGINED = 1.6  # The imagined groups of all classes together weigh as this many real ones.


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def balanced_accuracy(
    right: np.ndarray,
    labels: np.ndarray,
    classes: int,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Estimate:
    """The mean over the classes of the fraction of their images that are `right`.

    Args:
        weights: How many of the site's images each one stands for.
        groups: Images with the same integer are not independent.
    """
    return _class_mean(right.astype(float), 0.0, labels, classes, weights, groups)


def paired_gain(
    before: np.ndarray,
    after: np.ndarray,
    labels: np.ndarray,
    classes: int,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Estimate:
    """The change in balanced accuracy, from whether two models are right on the same images."""
    return _class_mean(after.astype(float) - before, -1.0, labels, classes, weights, groups)


def _class_mean(
    scores: np.ndarray,
    least: float,
    labels: np.ndarray,
    classes: int,
    weights: np.ndarray | None,
    groups: np.ndarray | None,
) -> Estimate:
    """The mean of the classes' weighted means of scores that lie from `least` to 1.

    The variance is the linearized one of survey sampling, summed within groups. That alone is zero
    for a perfect score, so each end is computed as if part of one more group had been seen with
    the extreme score, as Fay and Feuer (1997) do for weighted rates.
    """
    if not len(labels):
        return Estimate((least + 1) / 2, least, 1.0)
    weights = np.ones(len(labels)) if weights is None else weights
    groups = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    labels = np.unique(labels, return_inverse=True)[1]
    totals, sums = np.bincount(labels, weights), np.bincount(labels, weights * scores)
    seen = len(totals)
    unseen = (classes - seen) * (len(labels) < max(_LABELS_TO_RULE_OUT, 10 * classes))
    cells = np.bincount(np.unique(groups * seen + labels, return_inverse=True)[1], weights)
    typical = cells @ cells / cells.sum()
    extra = typical * min(1, _IMAGINED / seen)

    def end(extreme: float, side: int) -> float:
        means = (sums + extra * extreme) / (totals + extra)
        residuals = weights * (scores - means[labels]) / (totals + extra)[labels]
        variance = np.square(np.bincount(groups, residuals)).sum()
        variance += extra * typical * np.square((extreme - means) / (totals + extra)).sum()
        variance = variance / seen**2 + unseen * (_UNSEEN_DEVIATION / classes) ** 2
        return float(np.clip(means.mean() + side * Z_95 * np.sqrt(variance), least, 1))

    return Estimate(float(np.mean(sums / totals)), end(least, -1), end(1.0, 1))
