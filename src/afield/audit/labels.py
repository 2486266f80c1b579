"""Likely wrong labels: those that a linear probe fitted to all the other images contradicts.

The probe is a ridge regression, whose leave-one-out predictions have a closed form, so the time
grows only with the number of images.
"""

from typing import NamedTuple

import numpy as np

from afield.data.similarity.neighbours import unit_rows

LEAST_PROBABILITY = 0.2
_LEAST_PER_CLASS = 5
_DIMENSIONS = 256
_WHITENING = 0.4
_PENALTY = 1.5
# How much further another class must be for a label to be distrusted in the second round.
_DISTRUST = 0.3
_ERROR_RATE = 0.05  # The prior probability that a label is wrong.
_SAMPLE = 10_000


class Suspect(NamedTuple):
    """An image, the class that it more likely has, and the probability that its label is wrong."""

    position: int
    suggested: int
    probability: float


def suspect_labels(
    features: np.ndarray, labels: np.ndarray, domains: np.ndarray, bundles: np.ndarray
) -> list[Suspect]:
    """The suspects, the likeliest first. Copies share a bundle, and never vouch for each other."""
    judged = np.flatnonzero(np.bincount(labels)[labels] >= _LEAST_PER_CLASS)
    classes, given = np.unique(labels[judged], return_inverse=True)
    if len(classes) < 2:
        return []
    _, firsts, bundle_of = np.unique(bundles[judged], return_index=True, return_inverse=True)
    fitted = judged[firsts]
    scores = _left_out_scores(features[fitted], given[firsts], domains[fitted], len(classes))
    wrong, best = _probability_wrong(scores[bundle_of], given), scores.argmax(axis=1)[bundle_of]
    flagged = np.flatnonzero((wrong >= LEAST_PROBABILITY) & (best != given))
    return [
        Suspect(int(judged[i]), int(classes[best[i]]), float(wrong[i]))
        for i in flagged[np.argsort(-wrong[flagged], kind="stable")]
    ]


def _left_out_scores(
    features: np.ndarray, labels: np.ndarray, domains: np.ndarray, classes: int
) -> np.ndarray:
    """Images × classes. Classes weigh alike, and each domain has an intercept of its own."""
    sizes = np.bincount(labels)
    weights = (len(labels) / np.count_nonzero(sizes) / sizes[labels]).astype(np.float32)[:, None]
    domains = np.unique(domains, return_inverse=True)[1]

    def domain_means(rows: np.ndarray) -> np.ndarray:
        sums = np.zeros((domains.max() + 1, rows.shape[1]), np.float32)
        np.add.at(sums, domains, weights * rows)
        return (sums / np.bincount(domains, weights[:, 0]).astype(np.float32)[:, None])[domains]

    inputs = _whitened(np.nan_to_num(features - domain_means(features)))
    gram = inputs.T @ (weights * inputs) + _PENALTY * np.eye(inputs.shape[1])
    solved = inputs @ np.linalg.inv(gram).astype(np.float32)
    leverage = weights * (solved * inputs).sum(axis=1, keepdims=True)
    targets = (labels[:, None] == np.arange(classes)).astype(np.float32)
    intercepts = domain_means(targets)
    for _ in range(2):
        centred = targets - intercepts
        fit = solved @ (inputs.T @ (weights * centred))
        scores = (fit - leverage * centred) / (1 - leverage) + intercepts
        distrusted = scores.max(axis=1) - scores[np.arange(len(labels)), labels] > _DISTRUST
        targets[distrusted] = scores[distrusted]
    return scores


def _whitened(features: np.ndarray) -> np.ndarray:
    """The leading principal components, partly whitened, as rows of length 1."""
    sample = features[:: len(features) // _SAMPLE + 1]
    variances, directions = (each[..., -_DIMENSIONS:] for each in np.linalg.eigh(sample.T @ sample))
    scales = np.maximum(variances, 1e-6 * variances[-1] + 1e-12) ** (-_WHITENING / 2)
    return unit_rows(features @ (directions * scales))


def _probability_wrong(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """By Bayes' rule, if a few labels are random and the true class follows the scores' softmax."""
    from scipy.special import softmax

    def chances(scale: float, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """The chance of each given label by being right, and by being a mistake."""
        own = softmax(scale * scores[rows], axis=1)[np.arange(len(labels[rows])), labels[rows]]
        return (1 - _ERROR_RATE) * own, _ERROR_RATE * (1 - own) / (scores.shape[1] - 1)

    sample = slice(None, None, len(labels) // _SAMPLE + 1)
    scales = np.geomspace(0.1, 50, 40).tolist()
    scale = max(scales, key=lambda scale: np.log(sum(chances(scale, sample))).sum())
    right, mistaken = chances(scale, slice(None))
    return mistaken / (right + mistaken)
