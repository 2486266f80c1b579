"""How long a run is, and when it validates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from afield.data.loading.sampling import Sampler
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
