"""Comparing rows with a baseline: paired t-tests over seeds, and Holm's correction."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean, stdev
from typing import NamedTuple

from afield.metrics.intervals import mean_interval

_ROUNDING = 1e-9


class PairedTest(NamedTuple):
    """The mean difference, with Student's 95% interval and the two-sided p-value."""

    difference: float
    interval: tuple[float, float] | None = None
    p_value: float | None = None


def paired_test(gaps: Sequence[float]) -> PairedTest:
    """From each seed's difference in accuracy.

    Accuracies are counts, so a few seeds can give equal differences by chance. Those say nothing of
    the spread, and get neither interval nor p-value, unless the rows agree in every seed.
    """
    from scipy.special import stdtr

    mean, interval = fmean(gaps), mean_interval(gaps)
    if interval is None or stdev(gaps) < _ROUNDING:
        return PairedTest(mean, None if any(gaps) else interval)
    statistic = abs(mean) / stdev(gaps) * math.sqrt(len(gaps))
    low, high = interval
    p_value = 2 * float(stdtr(len(gaps) - 1, -statistic))
    return PairedTest(mean, (max(low, -1.0), min(high, 1.0)), p_value)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Each p-value adjusted for all these comparisons. One without a p-value counts among them."""
    rising = sorted((p, place) for place, p in enumerate(p_values) if p is not None)
    scaled = (min(1.0, (len(p_values) - rank) * p) for rank, (p, _) in enumerate(rising))
    adjusted = dict(zip((place for _, place in rising), accumulate(scaled, max), strict=True))
    return [adjusted.get(place) for place in range(len(p_values))]
