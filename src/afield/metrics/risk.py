"""Thresholds with finite-sample guarantees. They hold for new images drawn as the labelled were."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr

# Another runtime's probabilities differ in their last digits, and must not cross a threshold.
_MARGIN = 0.999
_MOST_STARTS = 4


def labels_needed(rate: float, confidence: float) -> int:
    """The fewest images that can show a rate of failure to be at most `rate`, if none fails."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - rate))


def recall_threshold(
    probabilities: np.ndarray, recall: float, confidence: float, skipped: ArrayLike = ()
) -> float | None:
    """The highest threshold that `recall` of a class reaches, from its images' probabilities.

    It is the order statistic of Tong, Feng and Li (2018). None if the images are too few.
    `skipped` images have no label, so each is taken to be of the class if it would be missed.
    """
    lowest = _lowest_kept(probabilities, np.asarray(skipped), 1 - recall, confidence)
    return None if lowest is None else _MARGIN * lowest


def false_alarm_threshold(
    probabilities: np.ndarray, rate: float, confidence: float, skipped: ArrayLike = ()
) -> float | None:
    """The lowest threshold that at most `rate` of the other classes' images reach, or None."""
    lowest = _lowest_kept(-probabilities, -np.asarray(skipped), rate, confidence)
    if lowest is None:
        return None
    return math.nextafter(min(-lowest / _MARGIN, (1 - lowest) / 2), math.inf)


def novelty_threshold(
    novelty: np.ndarray, rate: float, confidence: float, skipped: ArrayLike = ()
) -> float | None:
    """The lowest novelty that at most `rate` of such images exceed, or None."""
    lowest = _lowest_kept(-novelty, -np.asarray(skipped), rate, confidence)
    # A novelty near 0 is a small difference of large terms, so the margin has a floor.
    return None if lowest is None else max(-lowest / _MARGIN, 1 - _MARGIN - lowest)


def _lowest_kept(
    scores: np.ndarray, skipped: np.ndarray, rate: float, confidence: float
) -> float | None:
    """The highest of the scores below which at most `rate` of their population lies."""
    pooled = np.concatenate([scores, skipped])
    order = np.argsort(pooled, kind="stable")
    is_skipped = order >= len(scores)
    sizes = len(scores) + np.cumsum(is_skipped) - is_skipped
    passes = bdtr(np.arange(len(order)), sizes, rate) <= 1 - confidence
    allowed = int(np.append(passes, False).argmin())
    return float(pooled[order[allowed - 1]]) if allowed else None


def confidence_threshold(
    confidences: np.ndarray, wrong: np.ndarray, error: float, confidence: float
) -> float | None:
    """The lowest confidence from which on at most `error` of the predictions are wrong, or None.

    This is Learn then Test (Angelopoulos et al., 2021) with exact binomial tests. The threshold is
    lowered until a test fails, from a few starts that share the risk: so one confident mistake
    does not end the search.
    """
    order = np.argsort(-confidences, kind="stable")
    ranked = confidences[order]
    kept = np.flatnonzero(np.append(ranked[:-1] > ranked[1:], True)) + 1  # No cut within a tie.
    chances = bdtr(np.cumsum(wrong[order])[kept - 1], kept, error)
    if (spare := len(order) / labels_needed(error, confidence)) < 1:
        return None
    starts = min(1 + int(math.log2(spare)), _MOST_STARTS)
    passes = np.append(chances <= (1 - confidence) / starts, False)
    least = labels_needed(error, 1 - (1 - confidence) / starts)
    best = 0
    for start in np.searchsorted(kept, np.geomspace(least, len(order), starts + 1)[:-1].round()):
        if passes[start]:
            best = max(best, kept[start + passes[start:].argmin() - 1])
    if not best:
        return None
    # Just below the last prediction that is kept, and above the first that is not.
    last, following = float(ranked[best - 1]), float(ranked[best]) if best < len(ranked) else 0.0
    return max(_MARGIN * last, (last + following) / 2)
