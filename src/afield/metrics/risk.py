"""Thresholds with finite-sample guarantees. They hold for new images drawn as the labelled were."""

import math

import numpy as np
from scipy.special import bdtr

# Another runtime's probabilities differ in their last digits, and must not cross a threshold.
_MARGIN = 0.999
_MOST_STARTS = 4


def labels_needed(rate: float, confidence: float) -> int:
    """The fewest images that can show a rate of failure to be at most `rate`, if none fails."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - rate))


def recall_threshold(probabilities: np.ndarray, recall: float, confidence: float) -> float | None:
    """The highest threshold that `recall` of a class reaches, from its images' probabilities.

    It is the order statistic of Tong, Feng and Li (2018). None if the images are too few.
    """
    count = len(probabilities)
    allowed = np.count_nonzero(bdtr(np.arange(count), count, 1 - recall) <= 1 - confidence)
    return _MARGIN * float(np.sort(probabilities)[allowed - 1]) if allowed else None


def confidence_threshold(
    confidences: np.ndarray, wrong: np.ndarray, error: float, confidence: float
) -> float | None:
    """The lowest confidence from which on at most `error` of the answers are wrong, or None.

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
    # Just below the last answer that is kept, and above the first that is not.
    last, following = float(ranked[best - 1]), float(ranked[best]) if best < len(ranked) else 0.0
    return max(_MARGIN * last, (last + following) / 2)
