"""Refitting a linear head at a new site, from a few labelled images and many unlabelled ones.

The sources' head stays as the prior: a ridge regression adds to it only what the site's images
call for. They are the labelled ones, and with less weight the unlabelled ones under the head's own
guesses, which draws the boundary into the gaps between the site's clusters.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from afield.inference.novelty import Gaussians

# These were chosen with the field suite in view. Results change little within a factor of three.
_PENALTY = 0.2  # For features of unit variance in total.
_UNLABELLED_WEIGHT = 20  # All unlabelled images together weigh as this many labelled ones.
_SHARPNESS = 3  # The standard deviation of the logits from which guesses are made.
_ROUNDS = 3
_MIX_WEIGHT = 3  # An expected mix of classes weighs as this many labels a class.
# Classes lie closer together at a new site than at the sources.
_CONTRACTION = 0.7


@dataclass(frozen=True, eq=False)
class Head:
    """A linear head: `weight` is classes × width."""

    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + self.bias

    def scaled(self, factor: float) -> "Head":
        return Head(factor * self.weight, factor * self.bias)

    def moved(self, change: np.ndarray) -> "Head":
        return Head(self.weight, self.bias + change)


def refit_unlabelled(head: Head, features: np.ndarray, mix: np.ndarray) -> Head:
    """The head for images whose classes have the shares `mix`. It favours no common class."""
    prior = _like_one_hot(head, features)
    weights, found = np.full(len(features), _UNLABELLED_WEIGHT / len(features)), prior
    for _ in range(_ROUNDS):
        found = _regress(prior, features, guess(found(features), mix), weights, features)
    found = found.scaled(_SHARPNESS / _spread(found(features)))
    found = found.moved(_offsets(found(features), mix) - np.log(np.where(mix > 0, mix, 1)))
    return _as_sure_as(head, found, features)


def refit_labelled(
    head: Head,
    sources: Gaussians,
    labelled: np.ndarray,
    labels: np.ndarray,
    unlabelled: np.ndarray,
    mix: np.ndarray | None = None,
) -> Head:
    """The head for labelled and unlabelled features. `mix` is that of the latter, if known."""
    classes, site = len(head.bias), np.concatenate([labelled, unlabelled])
    prior = _like_one_hot(head, sources.means[sources.counts > 0])
    labelled, labels = _with_missing_classes(labelled, labels, sources)
    counts, targets = np.bincount(labels, minlength=classes), np.eye(classes)[labels]
    weights = counts[counts > 0].mean() / counts[labels]
    found = _regress(prior, labelled, targets, weights, site)
    if len(unlabelled):
        points = np.concatenate([labelled, unlabelled])
        each = min(_UNLABELLED_WEIGHT / len(unlabelled), 0.5)
        weights = np.append(weights, np.full(len(unlabelled), each))
        pull = _MIX_WEIGHT / (_MIX_WEIGHT + len(labels) / classes)
        for _ in range(_ROUNDS):
            guesses = guess(found(unlabelled))
            if mix is not None:
                guesses = guess(found(unlabelled), pull * mix + (1 - pull) * guesses.mean(axis=0))
            found = _regress(prior, points, np.concatenate([targets, guesses]), weights, site)
    return _as_sure_as(head, found, site)


def guess(logits: np.ndarray, mix: np.ndarray | None = None) -> np.ndarray:
    """Soft labels from logits of any scale. With a `mix`, the classes get those shares of them."""
    logits = logits * (_SHARPNESS / _spread(logits))
    return softmax(logits if mix is None else logits + _offsets(logits, mix), axis=1)


def _offsets(logits: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """What to add to the logits for the mean probabilities to be `mix`, by Sinkhorn's iteration."""
    offsets, mix = -logits.mean(axis=0), np.maximum(mix, 1e-4)
    for _ in range(20):
        offsets += np.log(mix / (softmax(logits + offsets, axis=1).mean(axis=0) + 1e-12))
    return offsets


def _regress(
    prior: Head, points: np.ndarray, targets: np.ndarray, weights: np.ndarray, site: np.ndarray
) -> Head:
    from sklearn.linear_model import Ridge

    variance = site.var(axis=0).sum() or points.var(axis=0).sum() or 1.0
    ridge = Ridge(_PENALTY * variance).fit(points, targets - prior(points), weights)
    return Head(prior.weight + ridge.coef_, prior.bias + ridge.intercept_)


def _with_missing_classes(
    points: np.ndarray, labels: np.ndarray, sources: Gaussians
) -> tuple[np.ndarray, np.ndarray]:
    """A class with no label gets one: its source mean, moved as the labelled classes have moved."""
    means, known = _CONTRACTION * sources.means, sources.counts > 0
    shifts = [points[labels == c].mean(axis=0) - means[c] for c in np.unique(labels) if known[c]]
    missing = np.setdiff1d(np.flatnonzero(known), labels)
    stand_ins = means[missing] + (np.mean(shifts, axis=0) if shifts else 0)
    return np.concatenate([points, stand_ins]), np.append(labels, missing)


def _spread(logits: np.ndarray) -> float:
    """The standard deviation of logits, leaving out what all images or all classes share."""
    centred = logits - logits.mean(axis=0)
    return float(np.std(centred - centred.mean(axis=1, keepdims=True))) or 1.0


def _like_one_hot(head: Head, points: np.ndarray) -> Head:
    """The head, with outputs on `points` that vary as much as one-hot labels do."""
    classes = len(head.bias)
    centred = Head(head.weight - head.weight.mean(axis=0), np.zeros(classes))
    return centred.scaled(np.sqrt(classes - 1) / classes / _spread(centred(points)))


def _as_sure_as(head: Head, found: Head, points: np.ndarray) -> Head:
    """Guesses are no evidence, so they must not raise the confidences."""
    return found.scaled(_spread(head(points)) / _spread(found(points)))
