"""The training loop. It knows methods only by their contract."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from afield.inference.scoring import Loader
from afield.methods.contract import Batch, Method
from afield.methods.milestones import warn_of_unreached
from afield.seeds import derive_seed
from afield.training.augmentation.settings import AugmentSettings
from afield.training.batch_norm import estimate_batch_norm
from afield.training.checkpoint import load_checkpoint, save_checkpoint
from afield.training.head import fit_head, is_clearly_worse
from afield.training.history import DivergedError, History, require_no_collapse
from afield.training.loader import SourceImages, training_batches
from afield.training.micro_batches import micro_batch_updates
from afield.training.optimizers import Optimizers, attention_for, fresh_parameters
from afield.training.schedule import Phases, Schedule, sampler_for
from afield.training.selection import BestCheckpoint, Selection, Validation, validate
from afield.training.settings import AverageSettings, HeadSettings, OptimSettings, TrainSettings
from afield.training.swad import Swad

# On an accelerator, losses are read back this seldom, and before anything is stored.
_STEPS_BETWEEN_READS = 20


@dataclass(frozen=True)
class TrainerSettings:
    """The settings that the trainer follows."""

    train: TrainSettings
    optim: OptimSettings
    average: AverageSettings
    head: HeadSettings
    augment: AugmentSettings


@dataclass(frozen=True)
class Callbacks:
    """Hooks that cannot steer a run. `measure` adds to a record, and `recorded` sees them all."""

    measure: Callable[[], Mapping[str, Any]] = dict
    recorded: Callable[[list[dict[str, Any]]], None] = lambda records: None


def has_linear_head(method: Method) -> bool:
    return isinstance(method.head, torch.nn.Linear) and method.head.bias is not None


class Trainer:
    """Trains `method` on `training` and chooses on `validation`, both images by source domain.

    It is never told of a held-out domain. Every draw derives from the seed and the step's number,
    so a checkpoint needs no generator's state. A subclass may replace `batches` and `initialize`.
    """

    def __init__(
        self,
        method: Method,
        loader: Loader,
        training: Mapping[str, np.ndarray],
        validation: Mapping[str, np.ndarray],
        settings: TrainerSettings,
        checkpoint: Path | None = None,
    ) -> None:
        self.method, self.loader = method, loader
        self.distributed, self.progress = loader.runtime.distributed, loader.runtime.progress
        self.training, self.validation = training, validation
        self.settings, self.checkpoint = settings, checkpoint
        train, average = settings.train, settings.average
        self.sampler = sampler_for(train, training, loader.strata)
        self.schedule = Schedule.of(train, average, self.sampler)
        self.phases = Phases.of(method, self.schedule.steps)
        self.images = SourceImages(method, loader, self.sampler)
        self.fits_head = (
            settings.head.fit
            and has_linear_head(method)
            and (method.backbone.spec.pretraining != "none" or not self.schedule.steps)
        )
        fresh = fresh_parameters(method, self.fits_head)
        self.optimizers = Optimizers(method, settings.optim, fresh, self.distributed)
        # With many labels, few images have all of them right, so that accuracy ranks nothing.
        select = "loss" if loader.labels.ndim == 2 and train.select != "last" else train.select
        self.selection: Selection = (
            Swad(method, average)
            if average.kind == "swad"
            else BestCheckpoint(method, select, average, self.schedule.steps, self.phases.last)
        )
        self.history = History(stretch=self.schedule.curve_stretch)
        self.probe_accuracy: float | None = None  # On validation, before the first step.
        self.done = 0
        self.began = self._saved_at = time.monotonic()

    def run(self, callbacks: Callbacks) -> tuple[int, Validation]:
        """Train to the end. The method is left with the chosen weights; return their step."""
        self._start()
        callbacks.recorded(self.history.records)
        self.method.train()
        steps = self.schedule.steps
        remaining = range(self.done, 0 if self.selection.ends_run else steps)
        with self.progress.task("Training", steps, self.done) as advance:
            for batch in self.batches(remaining):
                self._step(batch)
                self.progress.detail = self.history.describe()
                advance(1)
                if self.schedule.validates_after(self.done):
                    self._evaluate(callbacks)
                    if self.selection.ends_run:
                        break
                elif self._checkpoint_is_due():
                    self._save()
        self.progress.detail = ""
        if not self.history.records:
            self._evaluate(callbacks)
        step, validation = self._load_selected()
        if steps and self.fits_head and self.settings.head.whiten and self.method.ends_in_head():
            validation = self._refit(validation)
        if self.probe_accuracy is not None and validation.accuracy is not None:
            images, classes = self._validation_images, self.method.task.num_classes
            require_no_collapse(self.probe_accuracy, validation.accuracy, images, classes)
        return step, validation

    def fall_back(self) -> int:
        """After a divergence, give the method the best weights so far, and return their step."""
        self._resume()
        weights, step, _ = self.selection.result()
        self.method.load_state_dict(weights, strict=False)
        return step if weights else self.done

    def _start(self) -> None:
        if self.checkpoint and self.distributed.on_main(self.checkpoint.exists):
            self.began -= self._resume()
            self.progress.say(f"Resuming at step {self.done} of {self.schedule.steps}.")
            return
        warn_of_unreached(self.method, self.schedule.steps)
        self.initialize()
        self._save()

    def initialize(self) -> None:
        """Set the weights that the first step starts from."""
        if self.settings.head.fit and not has_linear_head(self.method):
            self.progress.say("The method's head is no linear layer with a bias: it is not fitted.")
        if self.fits_head:
            self._fit_head()
            if self.schedule.steps:
                self.probe_accuracy = self._validate(cached=True).accuracy

    def batches(self, steps: range) -> Iterator[Batch]:
        spec = self.method.backbone.spec
        return training_batches(self.loader, spec, self.sampler, steps, self.settings.augment)

    def _step(self, batch: Batch) -> None:
        torch.manual_seed(
            derive_seed(self.settings.train.seed, "step", batch.step, self.distributed.rank)
        )
        self.method.before_step(batch.step, self.images)
        self.optimizers.set_step(*self.phases.position(batch.step))
        with self.distributed.sharing_buffers(self.method), attention_for(self.method):
            for update in micro_batch_updates(self.method, batch, self.settings.train.slice_size):
                self.history.note(batch.step, update)
                self.optimizers.apply(update)
        self.done = batch.step + 1
        if self.loader.runtime.device.type == "cpu" or self.done % _STEPS_BETWEEN_READS == 0:
            self.history.read(self.distributed)
        if self.phases.counts(self.done):
            self.selection.after_step(self.done)

    def _evaluate(self, callbacks: Callbacks) -> None:
        self.history.read(self.distributed)
        with self.selection.candidate():
            validation = self._validate(cached=self.done == self.schedule.steps)
            if self.phases.counts(self.done):
                self.selection.observe(self.done, validation)
            self.history.record(self.done, validation, callbacks.measure())
        self._save()
        callbacks.recorded(self.history.records)
        if self.schedule.steps:
            self.progress.say(f"Step {self.done}/{self.schedule.steps}: {self.history.describe()}")

    def _validate(self, cached: bool = False) -> Validation:
        """`cached` is for weights that are scored again: the first and the last."""
        augment = self.settings.augment
        validation = validate(self.method, self.loader, self.validation, augment, cached)
        if not math.isfinite(validation.loss or 0):
            raise DivergedError(
                f"The validation loss became {validation.loss} at step {self.done}."
            )
        return validation

    def _load_selected(self) -> tuple[int, Validation]:
        weights, step, validation = self.selection.result()
        self.method.load_state_dict(weights, strict=False)
        if validation is None:  # An average that has neither batch statistics nor a score yet.
            count = min(self.settings.average.batch_norm_batches, self.schedule.steps)
            batches = self.batches(range(count))
            torch.manual_seed(
                derive_seed(self.settings.train.seed, "batch norm", self.distributed.rank)
            )
            with self.distributed.sharing_buffers(self.method):
                estimate_batch_norm(self.method, batches)
            validation = self._validate()
        return step, validation

    @property
    def _validation_images(self) -> int:
        return sum(map(len, self.validation.values()))

    def _fit_head(self) -> None:
        settings, seed = self.settings, self.settings.train.seed
        fit_head(self.method, self.loader, self.training, settings.head, settings.augment, seed)

    def _refit(self, tuned: Validation) -> Validation:
        """Fit the head again, unless source validation speaks against the new one."""
        tuned_head = deepcopy(self.method.head.state_dict())
        self._fit_head()
        refitted = self._validate(cached=True)
        new, old = refitted.accuracy, tuned.accuracy
        if new is None or old is None:
            return refitted
        if worse := is_clearly_worse(new, old, self._validation_images):
            self.method.head.load_state_dict(tuned_head)
        outcome = ", so the fine-tuned head is kept" if worse else ""
        self.progress.say(f"With the head fitted again, validation is {new:.1%}{outcome}.")
        return tuned if worse else refitted

    def _checkpoint_is_due(self) -> bool:
        due = time.monotonic() - self._saved_at >= self.settings.train.checkpoint_seconds
        if self.distributed.size == 1:
            return due
        return self.done % _STEPS_BETWEEN_READS == 0 and self.distributed.on_main(lambda: due)

    def _save(self) -> None:
        self.history.read(self.distributed)
        weights = self.method.state_dict()
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            raise DivergedError(f"The weights were no longer finite after step {self.done}.")
        if (path := self.checkpoint) is None:
            return
        state = {
            "done": self.done,
            "seconds": time.monotonic() - self.began,
            "method": weights,
            "optimizers": self.optimizers.state_dict(),
            "loss_scale": self.optimizers.loss_scale,
            "selection": self.selection.state_dict(),
            "probe_accuracy": self.probe_accuracy,
            "history": asdict(self.history),
            "unreadable": sorted(
                set().union(*self.distributed.gather(self.loader.reader.unreadable))
            ),
        }
        self.distributed.on_main(lambda: save_checkpoint(path, state))
        self._saved_at = time.monotonic()

    def _resume(self) -> float:
        """Take up the checkpoint's state, and return the seconds spent on it."""
        assert self.checkpoint is not None
        state = load_checkpoint(self.checkpoint)
        self.done = state["done"]
        self.method.load_state_dict(state["method"])
        self.optimizers.load_state_dict(state["optimizers"])
        self.optimizers.loss_scale = state["loss_scale"]
        self.selection.load_state_dict(state["selection"])
        self.probe_accuracy = state["probe_accuracy"]
        self.history = History(**state["history"])
        self.loader.reader.unreadable.update(state["unreadable"])
        return state["seconds"]
