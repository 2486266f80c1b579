"""The stage that trains. It needs no folder."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from afield.inference.metadata import ModelMetadata
from afield.inference.scoring import predict_split
from afield.metrics.predictions import Predictions, accuracy
from afield.models.classifier import ClassifierModule
from afield.runs.prepare import Prepared, PreparedData
from afield.training.history import DivergedError
from afield.training.loop import Callbacks, Trainer, TrainerSettings
from afield.training.selection import Validation

Records = list[dict[str, Any]]


@dataclass(frozen=True)
class Fitted:
    """A trained model and its history.

    Attributes:
        step: That of the selected checkpoint.
        earlier_seconds: The time spent before the run was resumed.
        metadata: Complete, if fitting has measured the sources already.
        predictions: Those on source validation, in that case.
    """

    method: ClassifierModule
    step: int
    validation: Validation
    records: Records
    earlier_seconds: float
    metadata: ModelMetadata | None = None
    predictions: dict[str, Predictions] = field(default_factory=dict)


def fit(
    prepared: Prepared,
    checkpoint: Path | None = None,
    on_records: Callable[[Records], None] = lambda records: None,
    began: float | None = None,
) -> Fitted:
    """Train `prepared.method` in place, on the sources alone.

    With a `checkpoint`, training resumes from that file and keeps it current. After a divergence
    the method then has the last good weights, and the error says of which step.
    """
    method, split, settings = prepared.method, prepared.split, prepared.settings
    own = TrainerSettings(**{f.name: getattr(settings, f.name) for f in fields(TrainerSettings)})
    trainer = Trainer(method, prepared.loader, split.train, split.validation, own, checkpoint)
    trainer.began = began = began or time.monotonic()

    def tracked() -> dict[str, Any]:
        parts = {"holdout_accuracy": split.test, "reserved_accuracy": split.reserved}
        return {name: track(prepared, method, part) for name, part in parts.items()}

    callbacks = Callbacks(tracked if settings.train.track_holdout else dict, on_records)
    prepared.loader.runtime.progress.say(_announcement(prepared))
    try:
        step, validation = trainer.run(callbacks)
    except DivergedError as error:
        error.last_good_step = trainer.fall_back() if checkpoint and checkpoint.exists() else None
        raise
    records = trainer.history.records
    return Fitted(method, step, validation, records, began - trainer.began)


def track(
    prepared: PreparedData, method: ClassifierModule, parts: dict[str, np.ndarray]
) -> dict[str, float]:
    """Accuracy on held-out images, for reports. It chooses nothing."""
    title = "Tracking the held-out images"
    found = predict_split(
        method, prepared.loader, parts, title, cached=prepared.settings.train.steps == 0
    )
    return {domain: accuracy(each) for domain, each in found.items()}


def _announcement(run: Prepared) -> str:
    spec, sources = run.method.backbone.spec, run.split.train
    if not run.schedule.steps:
        return f"Fitting a head on {spec.name} at {spec.image_size} pixels, with no fine-tuning."
    return (
        f"Training {spec.name} at {spec.image_size} pixels with method {run.settings.method_name} "
        f"and stylization {run.stylization}: {run.schedule.steps:,} steps on "
        f"{sum(map(len, sources.values())):,} images from {len(sources)} source(s), "
        f"on {run.loader.runtime.device} in {run.precision}."
    )
