"""How far a measured accuracy can be trusted."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

_Z_95 = 1.959964


def wilson_interval(accuracy: float, images: float) -> tuple[float, float]:
    """The 95% interval of an accuracy measured on this many independent images."""
    prior = _Z_95**2 / images
    centre = (accuracy + prior / 2) / (1 + prior)
    reach = math.sqrt(prior * accuracy * (1 - accuracy) + prior**2 / 4) / (1 + prior)
    return max(centre - reach, 0.0), min(centre + reach, 1.0)


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean of independent values. One value has none."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    reach = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - reach, fmean(values) + reach
