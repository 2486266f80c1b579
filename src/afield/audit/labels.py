"""Likely wrong labels: those that a linear probe fitted to the other images contradicts."""

from typing import NamedTuple

import numpy as np

from afield.data.similarity.near_duplicates import unit_rows
from afield.heads import Head, ridge_solver
from afield.metrics.folds import deal_folds
from afield.targets import Target

LEAST_PROBABILITY = 0.2
_LEAST_PER_CLASS = 5
_FOLDS, _PENALTY = 10, 1.0
# How much further another class must be for a label to be distrusted in the second round.
_DISTRUST = 0.3
_ERROR_RATE = 0.05  # The prior probability that a label is wrong.
_SAMPLE = 20_000


class Suspect(NamedTuple):
    """An image, the class that it more likely has, and the probability that its label is wrong."""

    position: int
    suggested: int
    probability: float


def suspect_labels(
    features: np.ndarray, labels: np.ndarray, domains: np.ndarray, groups: np.ndarray
) -> list[Suspect]:
    """The suspects, the likeliest first. Copies have one group, so they stay in one fold."""
    judged = np.flatnonzero(np.bincount(labels)[labels] >= _LEAST_PER_CLASS)
    classes, given = np.unique(labels[judged], return_inverse=True)
    if len(classes) < 2:
        return []
    folds = deal_folds(given, groups[judged], _FOLDS)
    if not folds.any():
        return []
    scores = _out_of_fold_scores(features[judged], given, domains[judged], folds)
    wrong, best = _probability_wrong(scores, given), Target().predict(scores)
    flagged = np.flatnonzero((wrong >= LEAST_PROBABILITY) & (best != given))
    return [
        Suspect(int(judged[i]), int(classes[best[i]]), float(wrong[i]))
        for i in flagged[np.argsort(-wrong[flagged], kind="stable")]
    ]


def _out_of_fold_scores(
    features: np.ndarray, labels: np.ndarray, domains: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Images × classes. Classes weigh alike, and each domain has an intercept of its own."""
    sizes = np.bincount(labels)
    weights = (len(labels) / len(sizes) / sizes[labels]).astype(np.float32)
    targets = (labels[:, None] == np.arange(len(sizes))).astype(np.float32)
    inputs, intercepts, scores = np.nan_to_num(features), 0 * targets, 0 * targets
    for own in (domains == domain for domain in np.unique(domains)):
        inputs[own] -= np.average(inputs[own], 0, weights[own])
        intercepts[own] = np.average(targets[own], 0, weights[own])
    inputs, zero = unit_rows(inputs), Head(0 * inputs[: len(sizes)], 0 * targets[0])
    for _ in range(2):
        for held in (folds == fold for fold in np.unique(folds)):
            rows = np.flatnonzero(~held)[:: len(labels) // _SAMPLE + 1]
            solve = ridge_solver(zero, inputs[rows], weights[rows], _PENALTY)
            scores[held] = solve(targets[rows] - intercepts[rows])(inputs[held]) + intercepts[held]
        distrusted = scores.max(axis=1) - scores[np.arange(len(labels)), labels] > _DISTRUST
        targets[distrusted] = scores[distrusted]
    return scores


def _probability_wrong(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """By Bayes' rule, if a few labels are random and the true class follows the scores' softmax."""

    def chances(scale: float, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """The chance of each given label by being right, and by being a mistake."""
        probabilities = Target(temperature=1 / scale).probabilities(scores[rows])
        own = probabilities[np.arange(len(probabilities)), labels[rows]]
        return (1 - _ERROR_RATE) * own, _ERROR_RATE * (1 - own) / (scores.shape[1] - 1)

    sample = slice(None, None, len(labels) // _SAMPLE + 1)
    scales = np.geomspace(0.1, 50, 40).tolist()
    scale = max(scales, key=lambda scale: np.log(sum(chances(scale, sample))).sum())
    right, mistaken = chances(scale, slice(None))
    return mistaken / (right + mistaken)
