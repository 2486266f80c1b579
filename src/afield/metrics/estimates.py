"""Scores from 0 to 1 with what their 95% intervals need, over independent groups of images.

The interval is that of a Bayesian bootstrap over the groups, to which an imagined group is added:
a wrong one for the lower end, and a right one for the upper end (Gaffke, 2005; Learned-Miller and
Thomas, 2019). A few groups may all miss the rare patient on whom a model fails, and no spread among
them shows that. Each end is the quantile of a beta distribution with the bootstrap's mean and
variance. For a proportion of single images, this is close to Clopper and Pearson's interval.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

Interval = tuple[float, float] | None

# The imagined group's weight. 1 would be exact and wider; benchmarks/interval_coverage.py tests it.
_IMAGINED = 0.75


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score, and arrays with an entry for each group.

    Attributes:
        influence: The group's part in the score's error.
        fall: How far the score would fall with another group like it that is all wrong.
        rise: How far it would rise with one that is all right.
    """

    value: float
    influence: np.ndarray
    fall: np.ndarray
    rise: np.ndarray

    @classmethod
    def ratio(cls, hits: np.ndarray, counts: np.ndarray, groups: np.ndarray) -> "Estimate":
        """The sum of the images' `hits` over that of their `counts`. `groups` count from 0."""
        total = counts.sum()
        value = float(hits.sum() / total)
        weights = np.bincount(groups, counts) / total
        residuals = np.bincount(groups, hits) / total - value * weights
        # A group pulls the score towards itself, which hides some of its residual. A lone one
        # hides all of it, and is measured from the middle, which can only overstate it.
        influence = residuals / np.sqrt(np.maximum(1 - weights, 1e-12))
        influence[weights > 1 - 1e-9] = value - 0.5
        return cls(value, influence, value * weights, (1 - value) * weights)

    @classmethod
    def mean(cls, estimates: Iterable["Estimate"]) -> "Estimate":
        """The mean of scores over the same groups."""
        total, count = [0.0] * 4, 0
        for each in estimates:
            total = [a + b for a, b in zip(total, vars(each).values(), strict=True)]
            count += 1
        return cls(*(part / count for part in total))  # type: ignore[arg-type]

    def complement(self) -> "Estimate":
        return Estimate(1 - self.value, -self.influence, self.rise, self.fall)

    def interval(self, inflation: float = 1.0, imagined: float = _IMAGINED) -> Interval:
        """None for a single group. `inflation` multiplies the variance."""
        if np.count_nonzero(self.fall + self.rise) < 2:
            return None
        return self._low(inflation, imagined), 1 - self.complement()._low(inflation, imagined)

    def _low(self, inflation: float, imagined: float) -> float:
        if self.value < 1e-12:
            return 0.0
        # Among unequal groups, the imagined one is like the heavy ones, which decide the skew.
        weight = np.sum(self.fall**3) / np.sum(self.fall**2) / self.value
        total = 1 + imagined * weight
        mean = self.value / total
        spread = inflation * np.sum(self.influence**2) + weight * (self.value - mean) ** 2
        variance = (spread + imagined * (weight * mean) ** 2) / (total * (total + weight))
        size = mean * (1 - mean) / variance - 1
        low = betaincinv(mean * size, (1 - mean) * size, 0.025) if size > 0 else 0.0
        return float(min(low, self.value))


def difference_interval(first: Estimate, second: Estimate) -> Interval:
    """The 95% interval of `second` less `first`, both measured on the same images."""
    # Near 1/2 a beta distribution has no skew, which a whole imagined group makes up for.
    ends = Estimate.mean([second, first.complement()]).interval(imagined=1)
    return ends and (2 * ends[0] - 1, 2 * ends[1] - 1)


def number_groups(groups: np.ndarray) -> np.ndarray:
    """Numbers from 0 for a catalogue's groups. An image of group 0 has none, and gets its own."""
    alone = groups == 0
    numbers = np.arange(len(groups))
    numbers[alone] = np.arange(alone.sum())
    numbers[~alone] = alone.sum() + np.unique(groups[~alone], return_inverse=True)[1]
    return numbers


def proportion_interval(hits: np.ndarray, among: np.ndarray, groups: np.ndarray) -> Interval:
    """The interval of the fraction of the images `among` that are `hits`. Group 0 is none."""
    if not among.any():
        return None
    return Estimate.ratio(hits & among, among, number_groups(groups)).interval()


def mean_score_interval(scores: Iterable[float]) -> Interval:
    """The interval of the mean of independent scores, such as those of held-out domains."""
    values = np.array(list(scores))
    return Estimate.ratio(values, np.ones(len(values)), np.arange(len(values))).interval()
