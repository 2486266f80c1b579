"""The figures of an acceptance test, and the differences between two models, with intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from afield.metrics.estimates import Estimate, difference_interval, number_groups


def classification_scores(
    truth: np.ndarray,
    predicted: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray,
    classes: Sequence[str],
    inflation: float = 1.0,
) -> dict[str, Any]:
    """`macro_f1`, `auroc`, `interval`, `groups`, `by_class` and `confusion` of one domain.

    `classes` may go on past the columns of `probabilities`, with those that the model lacks.
    Means are over the classes that the images have. What is undefined is None. An image of group 0
    has no group. `inflation` multiplies the variances.
    """
    numbers, width, by_class = number_groups(groups), len(classes), {}
    overall = overall_estimates(truth, predicted, probabilities, numbers)

    def values(estimates: dict[str, Estimate | None]) -> dict[str, float | None]:
        return {name: None if each is None else each.value for name, each in estimates.items()}

    def intervals(estimates: dict[str, Estimate | None]) -> dict[str, Any]:
        return {name: each and each.interval(inflation) for name, each in estimates.items()}

    for label in np.union1d(truth, predicted).tolist():
        own = class_estimates(truth == label, predicted == label, numbers)
        ranked = label in _ranked_classes(truth, probabilities, [label])
        own["auroc"] = (
            auroc_estimate(truth == label, probabilities[:, label], numbers) if ranked else None
        )
        images = int(np.sum(truth == label))
        by_class[classes[label]] = {"images": images, **values(own), "interval": intervals(own)}
    confusion: dict[str, dict[str, int]] = {}
    for cell, count in zip(*np.unique(truth * width + predicted, return_counts=True), strict=True):
        confusion.setdefault(classes[cell // width], {})[classes[cell % width]] = int(count)
    return {
        **values({name: overall[name] for name in ("macro_f1", "auroc")}),
        "interval": intervals(overall),
        "groups": int(numbers.max()) + 1 if groups.any() else None,
        "by_class": by_class,
        "confusion": confusion,
    }


def paired_difference(
    truth: np.ndarray,
    first: tuple[np.ndarray, np.ndarray | None],
    second: tuple[np.ndarray, np.ndarray | None],
    groups: np.ndarray,
    classes: Sequence[str],
) -> dict[str, Any]:
    """The scores of `second` less those of `first`, on the same images.

    Each model is given as its predicted classes and its probabilities, or None for no AUROC.
    `accuracy`, `balanced_accuracy`, `macro_f1` and `auroc`, and in `by_class` each class's
    `sensitivity` and `specificity`, are None or have `first`, `second`, `difference` and the
    difference's 95% `interval`.
    """
    numbers, models = number_groups(groups), (first, second)

    def compare(old: Estimate | None, new: Estimate | None) -> dict[str, Any] | None:
        if old is None or new is None:
            return None
        scores = {"first": old.value, "second": new.value, "difference": new.value - old.value}
        return scores | {"interval": difference_interval(old, new)}

    by_class = {}
    for label in np.unique(truth).tolist():
        old, new = (class_estimates(truth == label, each[0] == label, numbers) for each in models)
        by_class[classes[label]] = {k: compare(old[k], new[k]) for k in old if k != "precision"}
    old, new = (overall_estimates(truth, *each, numbers) for each in models)
    return {name: compare(old[name], new[name]) for name in old} | {"by_class": by_class}


def overall_estimates(
    truth: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray | None, groups: np.ndarray
) -> dict[str, Estimate | None]:
    """The four headline scores. `groups` count from 0."""
    right, present, auroc = truth == predicted, np.unique(truth).tolist(), None
    if probabilities is not None and (ranked := _ranked_classes(truth, probabilities, present)):
        auroc = Estimate.mean(
            auroc_estimate(truth == c, probabilities[:, c], groups) for c in ranked
        )
    return {
        "accuracy": Estimate.ratio(right, np.ones(len(right)), groups),
        "balanced_accuracy": balanced_accuracy(right, truth, groups),
        "macro_f1": Estimate.mean(
            Estimate.ratio(2 * (right & (truth == c)), 1 * (truth == c) + (predicted == c), groups)
            for c in present
        ),
        "auroc": auroc,
    }


def balanced_accuracy(right: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> Estimate:
    """The mean of the classes' accuracies. `groups` count from 0."""
    classes = (truth == label for label in np.unique(truth))
    return Estimate.mean(Estimate.ratio(right & own, own, groups) for own in classes)


def class_estimates(
    own: np.ndarray, called: np.ndarray, groups: np.ndarray, rest: np.ndarray | None = None
) -> dict[str, Estimate | None]:
    """`rest` are the images that are known not to be of the class: by default, all the others."""
    among = {"sensitivity": own, "specificity": ~own if rest is None else rest, "precision": called}
    return {
        name: Estimate.ratio((own == called) & rows, rows, groups) if rows.any() else None
        for name, rows in among.items()
    }


def _ranked_classes(truth: np.ndarray, probabilities: np.ndarray, labels: list[int]) -> list[int]:
    """Those that have an AUROC: the model has them, and some but not all of the images do."""
    return [c for c in labels if c < probabilities.shape[1] and 0 < np.sum(truth == c) < len(truth)]


def auroc_estimate(
    positive: np.ndarray, scores: np.ndarray, groups: np.ndarray, rest: np.ndarray | None = None
) -> Estimate:
    """The area is the mean of either side's placements, and both add to its error (DeLong)."""
    scores, sides = np.nan_to_num(scores), []
    rest = ~positive if rest is None else rest
    for side, opposite, sign in ((positive, rest, 1), (rest, positive, -1)):
        own, others = sign * scores[side], np.sort(sign * scores[opposite])
        beaten = np.zeros(len(scores))
        beaten[side] = np.searchsorted(others, own) + np.searchsorted(others, own, "right")
        sides.append(Estimate.ratio(beaten / (2 * len(others)), side, groups))
    first, second = sides
    # A group's images cannot misplace more than all of the pairs.
    weights = np.minimum(first.fall + first.rise + second.fall + second.rise, 1)
    value = first.value
    return Estimate(
        value, first.influence + second.influence, value * weights, (1 - value) * weights
    )
