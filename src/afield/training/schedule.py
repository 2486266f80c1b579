"""How long a run is, when it validates, and the phases into which its method divides it."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from afield.data.loading.sampling import Sampler
from afield.methods.contract import Method
from afield.training.settings import AverageSettings, TrainSettings

# SWAD finds the valley by validating often: every 100 steps, and ten times in a short run.
_SWAD_MOST_STEPS, _SWAD_LEAST_EVALUATIONS = 100, 10
_VALIDATIONS_FOR_A_CURVE, _POINTS_ON_A_CURVE = 5, 15


@dataclass(frozen=True)
class Schedule:
    """The number of steps, and those after which the run validates."""

    steps: int
    eval_every: int
    eval_first: bool

    @classmethod
    def of(cls, train: TrainSettings, average: AverageSettings, sampler: Sampler) -> "Schedule":
        steps = sampler.steps_for(train.epochs or 1) if train.steps is None else train.steps
        every = math.ceil(steps / (train.evaluations or 1))
        if average.kind == "swad":
            every = min(every, _SWAD_MOST_STEPS, steps // _SWAD_LEAST_EVALUATIONS)
        return cls(steps, train.eval_every or max(every, 1), train.eval_first)

    @property
    def curve_stretch(self) -> int:
        """The steps behind each point of the loss curve, or 0 if validations give enough points."""
        enough = math.ceil(self.steps / self.eval_every) >= _VALIDATIONS_FOR_A_CURVE
        return 0 if enough else math.ceil(self.steps / _POINTS_ON_A_CURVE)

    def validates_after(self, done: int) -> bool:
        return done == self.steps or (done - self.eval_first) % self.eval_every == 0


def sampler_for(
    train: TrainSettings, training: Mapping[str, np.ndarray], labels: np.ndarray
) -> Sampler:
    pools, evened = list(training.values()), labels if train.balance_classes else None
    return Sampler(pools, train.sampling, train.batch_size, train.max_domains, train.seed, evened)


@dataclass(frozen=True)
class Phases:
    """The first step of each phase, and the run's length."""

    starts: tuple[int, ...]
    steps: int

    @classmethod
    def of(cls, method: Method, steps: int) -> "Phases":
        return cls((0, *sorted({step for step in method.phases() if 0 < step < steps})), steps)

    @property
    def last(self) -> int:
        """The first step of the last phase."""
        return self.starts[-1]

    def position(self, step: int) -> tuple[int, int]:
        """The step's number within its phase, and that phase's length."""
        number = bisect_right(self.starts, step)
        start, end = (*self.starts, self.steps)[number - 1 : number + 1]
        return step - start, end - start

    def counts(self, done: int) -> bool:
        """Whether the weights after `done` steps may be averaged and selected."""
        return done > self.last or not self.last
