"""SWAD (Cha et al., 2021): the mean of every step's weights across the validation loss's valley.

Segment k is the mean of the steps since validation k − 1. The valley starts at the first k whose
loss is the least of Ns in a row, and the threshold is (1 + r) times their mean. It ends at the last
k under the threshold before Ne in a row above it. The result is the mean of its segments.
"""

from contextlib import AbstractContextManager, nullcontext
from statistics import fmean
from typing import Any

from torch import nn

from afield.training.averaging import RunningMean, Tensors, snapshot, trainable
from afield.training.selection import Validation
from afield.training.settings import AverageSettings


class Swad:
    def __init__(self, model: nn.Module, settings: AverageSettings) -> None:
        self.model, self.settings = model, settings
        self.segment, self.valley = RunningMean(), RunningMean()
        self.waiting: list[tuple[int, float, Tensors]] = []  # Step, loss and segment.
        self.threshold: float | None = None
        self.last_step = 0

    @property
    def ends_run(self) -> bool:
        return self.threshold is not None and len(self.waiting) >= self.settings.overfit_patience

    def after_step(self, done: int) -> None:
        self.segment.add(trainable(self.model))

    def candidate(self) -> AbstractContextManager[None]:
        return nullcontext()

    def observe(self, done: int, validation: Validation) -> None:
        self.waiting.append((done, validation.loss or 0.0, snapshot(self.segment.mean)))
        self.segment = RunningMean()
        if self.threshold is None:
            del self.waiting[: -self.settings.optimum_patience]
            losses = [loss for _, loss, _ in self.waiting]
            if len(losses) < self.settings.optimum_patience or losses[0] > min(losses):
                return
            self.threshold = (1 + self.settings.tolerance) * fmean(losses)
        good = [i for i, (_, loss, _) in enumerate(self.waiting) if loss <= self.threshold]
        for _count in range(max(good, default=-1) + 1):
            self.last_step, _, segment = self.waiting.pop(0)
            self.valley.add(segment)

    def result(self) -> tuple[Tensors, int, None]:
        if self.valley.count or not self.waiting:
            return self.valley.mean, self.last_step, None
        step, _, segment = self.waiting[-1]
        return segment, step, None

    def state_dict(self) -> dict[str, Any]:
        return {
            "segment": vars(self.segment),
            "valley": vars(self.valley),
            "position": (self.waiting, self.threshold, self.last_step),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.segment, self.valley = RunningMean(**state["segment"]), RunningMean(**state["valley"])
        self.waiting, self.threshold, self.last_step = state["position"]
