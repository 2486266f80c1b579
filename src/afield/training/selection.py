"""Choosing the weights that a run ends with. Only source validation ever reaches this module."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

import numpy as np
from torch import nn

from afield.inference.scoring import Loader, predict_split
from afield.metrics.predictions import accuracy, log_loss
from afield.models.classifier import ClassifierModule
from afield.training.augmentation.settings import AugmentSettings
from afield.training.averaging import RunningMean, Tensors, changing, snapshot, swapped_in
from afield.training.loader import AugmentedLoader
from afield.training.settings import AverageSettings


@dataclass(frozen=True)
class Validation:
    """Accuracy and loss on each source that has validation images."""

    accuracies: dict[str, float] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)

    @property
    def accuracy(self) -> float | None:
        return fmean(self.accuracies.values()) if self.accuracies else None

    @property
    def loss(self) -> float | None:
        return fmean(self.losses.values()) if self.losses else None


def validate(
    model: ClassifierModule,
    loader: Loader,
    parts: Mapping[str, np.ndarray],
    augment: AugmentSettings,
    cached: bool = False,
) -> Validation:
    """`cached` is for weights that are scored again."""
    loader = AugmentedLoader.of(loader, augment) if augment.validation else loader
    found = predict_split(model, loader, parts, "Validating", cached=cached)
    return Validation(
        {domain: accuracy(each) for domain, each in found.items()},
        {domain: log_loss(each) for domain, each in found.items()},
    )


class Selection(Protocol):
    """A rule that chooses a checkpoint."""

    @property
    def ends_run(self) -> bool:
        """Whether more steps would be wasted."""

    def after_step(self, done: int) -> None:
        """See the weights after `done` steps."""

    def candidate(self) -> Any:
        """A context in which the model has the weights to be validated."""

    def observe(self, done: int, validation: Validation) -> None:
        """See the candidate's validation, from within its context."""

    def result(self) -> tuple[Tensors, int, Validation | None]:
        """The chosen weights, their last step, and their validation if they have had one."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class BestCheckpoint:
    """The best of the validated weights, live or averaged. Ties go to the earliest."""

    ends_run = False

    def __init__(
        self, model: nn.Module, rule: str, average: AverageSettings, steps: int, first: int = 0
    ) -> None:
        """`average.start` is a fraction of the steps from `first` to `steps`."""
        self.model, self.rule = model, rule
        left_out = first + int(average.start * (steps - first))
        self.averages_after = steps if average.kind == "none" else left_out
        self.average = RunningMean(average.decay if average.kind == "ema" else 1.0)
        self.best: Tensors = {}
        self.best_step = 0
        self.best_validation: Validation | None = None

    def after_step(self, done: int) -> None:
        if done > self.averages_after:
            self.average.add(changing(self.model))

    @contextmanager
    def candidate(self) -> Iterator[None]:
        with swapped_in(self.model, self.average.mean):
            yield

    def observe(self, done: int, validation: Validation) -> None:
        if self._improves(validation):
            self.best = snapshot(changing(self.model))
            self.best_step, self.best_validation = done, validation

    def result(self) -> tuple[Tensors, int, Validation | None]:
        return self.best, self.best_step, self.best_validation

    def state_dict(self) -> dict[str, Any]:
        validation = self.best_validation and vars(self.best_validation)
        return {"average": vars(self.average), "best": (self.best, self.best_step, validation)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average = RunningMean(**state["average"])
        self.best, self.best_step, validation = state["best"]
        self.best_validation = validation and Validation(**validation)

    def _improves(self, new: Validation) -> bool:
        best = self.best_validation
        if best is None or self.rule == "last" or not new.accuracies:
            return True
        if self.rule == "loss":
            return sum(new.losses.values()) < sum(best.losses.values())
        # Equal accuracies summed in another order must still tie.
        return sum(new.accuracies.values()) > sum(best.accuracies.values()) + 1e-12
