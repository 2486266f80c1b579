"""The records of a run, one for each validation, and the signs in them that it has diverged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from afield.errors import AfieldError
from afield.methods.contract import Update
from afield.runtime.distributed import Distributed
from afield.training.selection import Validation

_STANDARD_ERRORS = 3


class DivergedError(AfieldError):
    """A loss or a weight is no longer finite."""

    last_good_step: int | None = None


@dataclass
class History:
    """A run's records. They hold no timings, so that resuming leaves them the same."""

    records: list[dict[str, Any]] = field(default_factory=list)
    totals: dict[str, tuple[float, int]] = field(default_factory=dict)
    # If set, losses are also averaged over stretches of this many steps: last step, total, count.
    stretch: int = 0
    stretches: dict[str, list[tuple[int, float, int]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._unread: list[tuple[int, str | None, Tensor]] = []

    def note(self, step: int, update: Update) -> None:
        """Keep an update's figures as tensors: reading them would make the CPU wait for a GPU."""
        loss = update.loss.detach().float()
        metrics = {"loss": loss} if update.metrics is None else update.metrics
        self._unread.append((step, None, loss))
        for name, value in metrics.items():
            figure = value if isinstance(value, Tensor) else loss.new_full((), float(value))
            self._unread.append((step, name, figure.detach().float()))

    def read(self, distributed: Distributed) -> None:
        """Add up what was noted, and stop the run if any of it is not finite."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        values = torch.stack([figure.reshape(()) for _, _, figure in unread])
        distributed.average([values])
        for (step, name, _), value in zip(unread, values.tolist(), strict=True):
            if not math.isfinite(value):
                raise DivergedError(f"The {name or 'loss'} became {value} at step {step + 1}.")
            if name is not None:
                total, count = self.totals.get(name, (0.0, 0))
                self.totals[name] = total + value, count + 1
                if self.stretch and "loss" in name:
                    self._trace(name, step, value)

    def _trace(self, name: str, step: int, value: float) -> None:
        stretches = self.stretches.setdefault(name, [])
        goes_on = stretches and (stretches[-1][0] - 1) // self.stretch == step // self.stretch
        _, total, count = stretches.pop() if goes_on else (0, 0.0, 0)
        stretches.append((step + 1, total + value, count + 1))

    @property
    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.totals.items()}

    def record(self, done: int, validation: Validation, more: Mapping[str, Any]) -> dict[str, Any]:
        self.records.append(
            {
                "step": done,
                "metrics": self.means,
                "validation_accuracy": validation.accuracy,
                "validation_loss": validation.loss,
                "source_accuracy": validation.accuracies,
                **more,
            }
        )
        if self.stretches:
            self.records[-1]["loss_curves"] = {
                name: [[step, total / count] for step, total, count in stretches]
                for name, stretches in self.stretches.items()
            }
        self.totals, self.stretches = {}, {}
        return self.records[-1]

    def describe(self) -> str:
        """The running loss and the latest validation, for a progress bar."""
        means = self.means or (self.records[-1]["metrics"] if self.records else {})
        losses = [f"{name} {_short(value)}" for name, value in means.items() if "loss" in name][:2]
        accuracy = self.records[-1]["validation_accuracy"] if self.records else None
        return ", ".join(losses + ([] if accuracy is None else [f"validation {accuracy:.1%}"]))


def _short(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 1e5 else f"{value:.2g}"


class CollapsedError(DivergedError):
    """Training has left the model far worse on the sources than it began."""


def require_no_collapse(before: float, after: float, images: int, classes: int) -> None:
    """Raise if validation accuracy fell over half of the way to chance, and by more than noise."""
    fall, mean = before - after, (before + after) / 2
    noise = _STANDARD_ERRORS * math.sqrt(2 * mean * (1 - mean) / images)
    if fall > max(noise, (before - 1 / classes) / 2):
        raise CollapsedError(
            f"Training diverged: validation accuracy on {images:,} source images fell from "
            f"{before:.1%} before it to {after:.1%}."
        )
