"""Drawing a site's images for labelling, at random and with known probabilities.

Images to fit on are drawn within strata, so that a rare class is met early. Those for calibration
and testing all have the same probability, which exact bounds and plain scores need.
"""

import numpy as np

from afield.seeds import stream

PURPOSES = ("fit", "calibration", "test")
NOT_ASKED = -1

# The fraction of a class's images, those most typical of it, that form a stratum of their own.
_TYPICAL = 0.15
_MOST_STRATA = 60


def stratify(logits: np.ndarray) -> np.ndarray:
    """Each image's stratum: the class that it leans to, and whether it is among the clearest.

    Logits are centred first, so that a model that predicts one class for a whole site still
    separates its images. A rare class then gathers among the clearest of its own.
    """
    centred = logits - logits.mean(axis=0, dtype=np.float64)
    leaning = centred.argmax(axis=1)
    strata = 2 * leaning
    if 2 * logits.shape[1] <= _MOST_STRATA:
        margins = centred.max(axis=1) - np.sort(centred)[:, -2:][:, 0]
        for label in np.unique(leaning):
            own = leaning == label
            strata[own] += margins[own] > np.quantile(margins[own], 1 - _TYPICAL)
    return np.unique(strata, return_inverse=True)[1]


def draw(
    strata: np.ndarray,
    groups: np.ndarray,
    purposes: np.ndarray,
    count: int,
    purpose: str,
    rng: np.random.Generator,
    hold_back: bool = True,
) -> np.ndarray:
    """Up to `count` rows to label next. Labelling may stop anywhere, and the sample is still fair.

    No image is asked for twice, and no group serves two purposes.

    Args:
        groups: An integer for each image. Images with the same one are in one group.
        purposes: For each image, the place in `PURPOSES` of what it was asked for, or `NOT_ASKED`.
        hold_back: Leave a third of the groups, while others last, to each purpose not yet begun.
            Otherwise twenty labels could take all of twenty patients, and leave none to test on.
    """
    own = PURPOSES.index(purpose)
    groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)[1:]
    asked = purposes != NOT_ASKED
    uses = np.bincount(groups[purposes == own], minlength=len(sizes))
    free = ~asked & ~np.isin(groups, groups[asked & (purposes != own)])

    is_grouped = len(groups) >= 1.5 * len(sizes)
    waiting = np.setdiff1d(range(len(PURPOSES)), np.append(purposes, own))
    thirds = stream("purposes").permutation(len(sizes)) % len(PURPOSES)
    held_back = np.isin(thirds, waiting) & (uses == 0) & (hold_back and is_grouped)
    rows = rng.permutation(np.flatnonzero(free))
    last = held_back[groups[rows]]
    if purpose == "fit":
        earlier = np.bincount(strata[purposes == own], minlength=strata.max() + 1)
        # The square root lies between equal numbers from each stratum and equal probabilities.
        rates = np.sqrt(np.bincount(strata))[strata[rows]]
        turns = _ranks(2 * strata[rows] + last) + earlier[strata[rows]]
        order = (turns + rng.random(len(earlier))[strata[rows]] / 2) / rates
    else:
        # Each group's turn is independent of its size, since a bound counts groups.
        order = _ranks(groups[rows]) + uses[groups[rows]] + rng.random(len(sizes))[groups[rows]]
    return rows[np.lexsort((order, last))[:count]]


def sampling_weights(strata: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each of the `rows` that were drawn to fit on, how many images it stands for."""
    return np.bincount(strata)[strata[rows]] / np.bincount(strata[rows])[strata[rows]]


def _ranks(keys: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones have its key."""
    order, ranks = np.argsort(keys, kind="stable"), np.empty(len(keys), int)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks
