"""Keeping a rare class's recall while a head is refitted.

A few images show little of a class's variety, so a head fitted to them misses the rest of it.
"""

import numpy as np

from afield.heads import Head
from afield.targets import Target

# A class is rare below the first of these fractions of an even share, and not above the second.
_RARE = (0.4, 0.6)
# The labels at which a rare class's weights have moved half way, and at which it may lose half of
# the images that the old head gave it.
_LABELS_TO_MOVE, _LABELS_TO_SHRINK = 2.0, 10.0
_FALSE_ALARMS = 15  # So many count as one label of the class, and twice as many as four.
_LABELS_TO_BALANCE = 4  # With fewer, leaving one out changes the class too much.


def protect_rare_classes(
    old: Head,
    new: Head,
    site: np.ndarray,
    labels: np.ndarray,
    frequencies: np.ndarray,
    added: np.ndarray,
) -> Head:
    """Keep a rare class near where it was, until it has enough labels to say where it belongs.

    The labelled images come first in `site`. An `added` class has no place to be kept at.
    """
    classes, before = len(old.bias), Target().predict(old(site))
    after = Target().predict(new(site))
    rarity = rarity_of(np.minimum(frequencies, predicted_fractions(new(site)))) * ~added
    # False alarms count too, or a class that the site lacks would never give up its images.
    false_alarms = before[: len(labels)][before[: len(labels)] != labels]
    evidence = np.bincount(labels, minlength=classes).astype(float)
    evidence += (np.bincount(false_alarms, minlength=classes) / _FALSE_ALARMS) ** 2

    kept = rarity * _LABELS_TO_MOVE / (_LABELS_TO_MOVE + evidence)
    if added.any():  # An old row would take back an added class, with no label to gain by it.
        kept *= np.isin(np.arange(classes), labels)
    # What an added class has taken was never rightly an old one's.
    least = np.bincount(before[~added[after]], minlength=classes) / len(site)
    least *= _LABELS_TO_SHRINK / (_LABELS_TO_SHRINK + evidence)
    return with_at_least(interpolate(new, old, kept), site, least, rarity)


def midway_offsets(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """What to add to rare classes' logits to put their boundaries midway, from out-of-fold logits.

    A class with many labels is fitted better than one with few, so on new images its margins are
    wider, even where both had the same weight in the fit.
    """
    counts = np.bincount(labels, minlength=logits.shape[1])
    rarity, margins = rarity_of(counts / len(labels)), _margins(logits)
    offsets = np.zeros(len(counts))
    for label in np.flatnonzero((rarity > 0) & (counts >= _LABELS_TO_BALANCE)):
        own = labels == label
        offsets[label] = -(margins[own, label].mean() + margins[~own, label].mean()) / 2
    return rarity * offsets.clip(min=0)


def predicted_fractions(logits: np.ndarray) -> np.ndarray:
    """For each class, the fraction of the images that are predicted as it."""
    return np.bincount(Target().predict(logits), minlength=logits.shape[1]) / len(logits)


def rarity_of(fractions: np.ndarray) -> np.ndarray:
    """From 0 for a common class to 1 for a rare one."""
    return np.interp(len(fractions) * fractions, _RARE, (1, 0))


def interpolate(new: Head, old: Head, kept: np.ndarray) -> Head:
    """The head whose rows are each that fraction of the way back to the old one's."""
    if len(kept) == 2:  # The two rows are one boundary.
        kept = np.full(2, kept.max())
    weight, bias = old.weight - old.weight.mean(axis=0), old.bias - old.bias.mean()
    return Head(
        new.weight + kept[:, None] * (weight - new.weight), new.bias + kept * (bias - new.bias)
    )


def with_at_least(head: Head, site: np.ndarray, least: np.ndarray, rarity: np.ndarray) -> Head:
    """The head with each rare class's bias raised until it gets that fraction of the site."""
    margins, offsets = _margins(head(site)), np.zeros(len(least))
    for label in np.flatnonzero(rarity * least):
        offsets[label] = max(np.quantile(-margins[:, label], least[label]), 0)
    return head.shifted(rarity * offsets)


def _margins(logits: np.ndarray) -> np.ndarray:
    """Each logit less the greatest of the image's others."""
    second, best = np.sort(logits)[:, -2:, None].swapaxes(0, 1)
    return logits - np.where(logits == best, second, best)
