"""How far a measured accuracy can be trusted."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `afield --help` imports this module.
    import numpy as np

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


def resampled_interval(
    value: float, replicates: "np.ndarray", units: int, most: float = math.inf
) -> tuple[float, float] | None:
    """The 95% interval of a score from 0 to 1, from its bootstrap over `units` groups or images.

    Percentiles are too narrow for few units, and a point at 100%. So the replicates give only an
    effective number of images, at most `most`, for Wilson's interval (Korn and Graubard, 1998).
    """
    if units < 2:
        return None
    from scipy.special import stdtrit

    variance = float(replicates.var()) * units / (units - 1)
    if variance < 1e-12 or not 0 < value < 1:
        return wilson_interval(value, min(units, most))
    images = min(value * (1 - value) / variance, most)
    return wilson_interval(value, images * (_Z_95 / float(stdtrit(units - 1, 0.975))) ** 2)
