"""Textbook 95% intervals. Those of scores over groups of images are in `estimates`."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev


def binomial_interval(accuracy: float, images: int) -> tuple[float, float]:
    """Clopper and Pearson's interval of an accuracy measured on this many independent images."""
    from scipy.special import betaincinv

    right, wrong = accuracy * images, (1 - accuracy) * images
    low = betaincinv(right, wrong + 1, 0.025) if right else 0
    return float(low), float(betaincinv(right + 1, wrong, 0.975) if wrong else 1)


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean of independent values. One value has none."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    reach = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - reach, fmean(values) + reach
