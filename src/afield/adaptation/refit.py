"""Refitting a linear head at a new site.

The old head stays as the prior: a ridge regression adds to it only what the site's images call for.
They are the labelled ones, and with less weight the others under soft pseudo-labels, which draws
the boundary into the gaps between the site's clusters. No class prior is assumed unless one is
stated. The constants were chosen on one direction of the field suite: see docs/results.md.
"""

import numpy as np

from afield.adaptation.rare_classes import (
    interpolate,
    predicted_fractions,
    protect_rare_classes,
    rarity_of,
    with_at_least,
)
from afield.adaptation.source import Source
from afield.heads import Head, ridge_solver, sigmoid_refit
from afield.targets import Target

_PENALTY = 0.2  # For features whose variances sum to 1.
# Beyond this many classes, squared error is mostly that of wrong classes' logits, and fitting it
# would erase the old head. So the penalty grows.
_MANY_CLASSES = 10
_UNLABELLED_WEIGHT = 20  # All unlabelled images together weigh as this many labelled ones.
_SHARPNESS = 3  # The standard deviation of the logits that give pseudo-labels.
_ROUNDS = 3
_CONTRACTION = 0.7  # Classes lie closer together at a new site than at the sources.
# The old head speaks for the old classes alone. So a new one's logit is raised by this many
# standard deviations while it has up to this many labels, and by less and less after that.
_HEAD_START, _LABELS_OF_HEAD_START = 0.35, 5
_MULTI_LABEL_PENALTY = 0.1  # Chosen on the MIML scenes, with 25 and 100 labels.
_STATED_PRIOR_LABELS = 3  # A stated class prior weighs as this many labels a class.
_MOST_KEPT = 0.5  # Of the site, by a class that is stated to be rare.


def refit_labelled(
    source: Source,
    labelled: np.ndarray,
    labels: np.ndarray,
    unlabelled: np.ndarray,
    weights: np.ndarray | None = None,
    class_prior: np.ndarray | None = None,
) -> Head:
    """The head with the best balanced accuracy that these features and labels support.

    Args:
        weights: How many of the site's images each labelled one stands for.
        class_prior: Each class's fraction of the site, if the user has stated it.
    """
    if labels.ndim == 2:  # Its thresholds stay, so the head must give the site's probabilities.
        old = source.head.scaled(1 / source.temperature)
        return sigmoid_refit(old, labelled, labels, _MULTI_LABEL_PENALTY).scaled(source.temperature)
    classes, site = len(source.head.bias), np.concatenate([labelled, unlabelled])
    known = source.class_means
    means = np.array(list(known.values())) if len(known) > 1 else site
    prior = _like_one_hot(source.head, means)
    penalty = _penalty(site if np.ptp(site, axis=0).any() else means, classes)
    frequencies = np.bincount(labels, weights, classes)
    frequencies = (len(labels) * frequencies / frequencies.sum() + 0.5) / (
        len(labels) + classes / 2
    )

    given = np.bincount(labels, minlength=classes)
    added = source.added & (given > 0)
    points, extended = _with_missing_classes(labelled, labels, source, site)
    if source.added[labels].all():  # The site's images may all be of the new classes.
        site = np.vstack([site, points[len(labels) :]])
    counts, targets = np.bincount(extended), np.eye(classes)[extended]
    balance = counts[counts > 0].mean() / counts[extended]
    head = ridge_solver(prior, points, balance, penalty)(targets)
    if added.any() and len(unlabelled):
        # A new class's labels were sought out, so their number says little of how common it is.
        frequencies[added] = np.minimum(frequencies, predicted_fractions(head(site)))[added]
        frequencies[~added] *= (1 - frequencies[added].sum()) / frequencies[~added].sum()
    if len(unlabelled):
        each = np.full(len(unlabelled), min(_UNLABELLED_WEIGHT / len(unlabelled), 0.5))
        solve = ridge_solver(
            prior, np.vstack([points, unlabelled]), np.append(balance, each), penalty
        )
        for _ in range(_ROUNDS):
            pseudo = _pseudo_labels(head(unlabelled))
            expected = (frequencies + pseudo.mean(axis=0)) / 2
            if class_prior is not None:
                pull = _STATED_PRIOR_LABELS / (_STATED_PRIOR_LABELS + len(labels) / classes)
                expected += pull * (class_prior - expected)
            head = solve(np.vstack([targets, _pseudo_labels(head(unlabelled), expected)]))
    if added.any():
        start = _HEAD_START * _LABELS_OF_HEAD_START / np.maximum(given, _LABELS_OF_HEAD_START)
        start *= 1 + source.added[labels].all()  # Stand-ins vary less than images, and fit better.
        head = head.shifted(added * start * _spread(head(site)))
    head = _as_confident_as(source.head, head, site)
    return protect_rare_classes(source.head, head, site, labels, frequencies, added)


def refit_to_prior(source: Source, features: np.ndarray, class_prior: np.ndarray) -> Head:
    """The head for unlabelled images whose classes have these fractions. It favours no class.

    A rare class keeps its weights, and as many images as it had: nothing here tells its false
    alarms from its own. A class that is stated to be absent keeps nothing.
    """
    head = old = _like_one_hot(source.head, features)
    weights = np.full(len(features), _UNLABELLED_WEIGHT / len(features))
    solve = ridge_solver(old, features, weights, _penalty(features, len(class_prior)))
    for _ in range(_ROUNDS):
        head = solve(_pseudo_labels(head(features), class_prior))
    rarity = rarity_of(class_prior) * (class_prior > 0)
    head = interpolate(_like_one_hot(head, features), old, rarity)
    head = head.scaled(_SHARPNESS / _spread(head(features)))
    logs = np.log(np.where(class_prior > 0, class_prior, 1))
    head = head.shifted(_offsets(head(features), class_prior) - logs)
    had = predicted_fractions(source.head(features))
    head = with_at_least(head, features, np.minimum(had, _MOST_KEPT), rarity)
    return _as_confident_as(source.head, head, features)


def recentre(source: Source, features: np.ndarray) -> Head:
    """The head less the part of the site's mean logits that no class prior could have caused.

    Whatever the classes' fractions, unshifted images have mean logits within the convex hull of
    the source classes' own. So the bias moves the site's mean to the nearest point of that hull.
    """
    from scipy.optimize import nnls

    if len(means := source.class_means) < 2:
        return source.head
    logits = source.head(np.vstack([*means.values(), features.mean(axis=0)]))
    logits -= logits.mean(axis=1, keepdims=True)
    corners = logits[:-1] - logits[-1]
    # The nearest point of a hull, as non-negative least squares (Lawson and Hanson, 1974).
    system = np.vstack([corners.T, np.ones(len(corners))])
    fractions = nnls(system, np.eye(len(system))[-1], maxiter=30 * len(system))[0]
    return source.head.shifted(fractions @ corners / fractions.sum())


def _penalty(features: np.ndarray, classes: int) -> float:
    return _PENALTY * max(classes / _MANY_CLASSES, 1) ** 2 * (features.var(axis=0).sum() or 1.0)


def _pseudo_labels(logits: np.ndarray, class_prior: np.ndarray | None = None) -> np.ndarray:
    """Soft labels from logits of any scale. With a prior, the classes get those fractions."""
    logits = logits * (_SHARPNESS / _spread(logits))
    offsets = 0 if class_prior is None else _offsets(logits, class_prior)
    return Target().probabilities(logits + offsets)


def _offsets(logits: np.ndarray, class_prior: np.ndarray) -> np.ndarray:
    """What to add to logits for their mean probabilities to be the prior (Sinkhorn's iteration)."""
    probabilities = Target().probabilities(logits - logits.mean(axis=0)) + 1e-30
    scales, wanted = np.ones(len(class_prior)), len(logits) * np.maximum(class_prior, 1e-4)
    for _ in range(20):
        scales = wanted / (1 / (probabilities @ scales) @ probabilities)
    return np.log(scales) - logits.mean(axis=0)


def _with_missing_classes(
    points: np.ndarray, labels: np.ndarray, source: Source, site: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A class with no label gets one: its source mean, moved as the labelled classes have moved.

    With no source means, it is the mean of the site's images that the head gives to the class.
    """
    others = site[len(points) :]
    if source.added[labels].all() and len(source.class_means) > 1:
        return _with_old_classes(points, labels, source, others)
    if source.reference is None or len(source.class_means) < 2:
        predicted = Target().predict(source.head(others))
        missing = np.setdiff1d(predicted, labels)
        guesses = (others[predicted == c].mean(axis=0) for c in missing)
        return np.vstack([points, *guesses]), np.append(labels, missing)
    gaussians = source.reference.features
    means, known = _CONTRACTION * gaussians.means, gaussians.counts > 0
    if not len(missing := np.setdiff1d(np.flatnonzero(known), labels)):
        return points, labels
    shifts = [points[labels == c].mean(axis=0) - means[c] for c in np.unique(labels) if known[c]]
    stand_ins = means[missing] + (np.mean(shifts, axis=0) if shifts else 0)
    return np.vstack([points, stand_ins]), np.append(labels, missing)


def _with_old_classes(
    points: np.ndarray, labels: np.ndarray, source: Source, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Only new classes have labels, so nothing says how the old ones have moved but the site.

    Each is the mean of its predicted images, less those that are nearer to a new class. With no
    such image, it is its source mean.
    """
    old, known = np.array([*source.class_means]), np.array([*source.class_means.values()])
    new = np.array([points[labels == c].mean(axis=0) for c in np.unique(labels)])
    means, kept = known, others
    for _ in range(2 if len(others) else 0):
        centres = np.vstack([means, new])
        if means is known:  # At a shifted site, all are far from the sources.
            centres = np.vstack([centres, others.mean(axis=0)])
        nearest = (np.square(centres).sum(axis=1) - 2 * others @ centres.T).argmin(axis=1)
        kept = others[(nearest < len(old)) | (nearest >= len(old) + len(new))]
        if len(kept):
            predicted = Target().predict(recentre(source, kept)(kept))
            own = (kept[predicted == c] for c in old)
            means = np.array(
                [x.mean(axis=0) if len(x) else y for x, y in zip(own, known, strict=True)]
            )
    return np.vstack([points, means]), np.append(labels, old)


def _spread(logits: np.ndarray) -> float:
    """The standard deviation of logits, less what all images or all classes have in common."""
    centred = logits - logits.mean(axis=0)
    return float(np.std(centred - centred.mean(axis=1, keepdims=True))) or 1.0


def _like_one_hot(head: Head, points: np.ndarray) -> Head:
    """The head, with outputs on `points` that vary as much as one-hot labels do."""
    classes = len(head.bias)
    centred = Head(head.weight - head.weight.mean(axis=0), np.zeros(classes))
    return centred.scaled(np.sqrt(classes - 1) / classes / _spread(centred(points)))


def _as_confident_as(old: Head, new: Head, points: np.ndarray) -> Head:
    """Pseudo-labels are no evidence, so they must not raise the confidences."""
    centred = new.shifted(-new.bias.mean())
    return centred.scaled(_spread(old(points)) / _spread(new(points)))
