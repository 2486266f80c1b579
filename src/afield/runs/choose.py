"""The stage that fits the recipe to the data, from the sources alone."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple, TypedDict

from PIL import Image

from afield.data.images.read import UnreadableImageError
from afield.inference.scoring import predict_split
from afield.metrics.intervals import wilson_interval
from afield.metrics.scores import accuracy
from afield.runs.inputs import RunInputs
from afield.runs.prepare import Prepared, prepare
from afield.runs.settings import Settings
from afield.seeds import stream
from afield.training import survey
from afield.training.head import even_sample, fit_head
from afield.training.loop import has_linear_head

_SURVEYED_IMAGES, _PROBE_IMAGES = 300, 200
_ORIENTED = 2 / 3  # Between no preferred orientation, a half, and a fixed one.
_MOST_LOSS_AT_A_QUARTER = 0.005
_SIZE_OF_STEPS = 112  # `auto.steps` is for inputs up to this size.


class Choice(TypedDict):
    """Values by setting, and the evidence for them in a sentence."""

    settings: dict[str, Any]
    reason: str


class Probe(NamedTuple):
    accuracy: float
    images: int

    def __str__(self) -> str:
        return f"a linear probe gets {self.accuracy:.1%} of {self.images:,} validation images"


def choose(
    inputs: RunInputs, settings: Settings, prepared: Prepared
) -> tuple[Prepared, list[Choice]]:
    """The run prepared again with what `auto.*` lets it choose."""
    runtime = prepared.loader.runtime
    given = {
        "train.steps": {"auto.steps": None},
        "optim.lr": {"auto.lr": None},
        "model.backbone": {"auto.detail": None},
        "model.image_size": {"auto.detail": None},
        "augment.flip": {"auto.symmetry": False},
        "augment.min_area": {"auto.camera": False},
    }
    off = {k: x for key in given.keys() & settings.given for k, x in given[key].items()}
    choices = _choices(replace(prepared, settings=prepared.settings.with_values(off)))
    if not choices:
        return prepared, choices
    for choice in choices:
        runtime.progress.say(choice["reason"])
        for key, value in choice["settings"].items():
            section, _, name = key.partition(".")
            changed = replace(getattr(settings, section), **{name: value})
            settings = replace(settings, **{section: changed})
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # They have all been given once.
    try:
        return prepare(inputs, settings, runtime, prepared.sized_for_gpu), choices
    finally:
        logging.disable(disabled)


def _choices(run: Prepared) -> list[Choice]:
    auto, settings = run.settings.auto, run.settings
    trains = bool(run.schedule.steps or auto.steps)
    pretrained = run.method.backbone.spec.pretraining != "none"
    fits_head = settings.head.fit and pretrained and has_linear_head(run.method)
    probed = _probe(run) if auto.probe and trains and fits_head else None
    unfamiliar = probed is not None and wilson_interval(*probed)[0] < (auto.probe or 0)
    orients = auto.symmetry and (trains or settings.head.views)

    def on_main() -> list[Choice]:
        images = _grey_sample(run) if orients or (unfamiliar and auto.detail) else []
        images = images if len(images) >= survey.LEAST_IMAGES else []
        choices = list(_orientation(images)) if orients and images else []
        if probed is not None:
            choices += _tuning(run, probed, images) if unfamiliar else [_familiar(run, probed)]
        return choices

    return run.loader.runtime.distributed.on_main(on_main)


def _probe(run: Prepared) -> Probe | None:
    """A linear probe's result on source validation, if there is any."""
    if not any(map(len, run.split.validation.values())):
        return None
    head = replace(run.settings.head, images=min(run.settings.head.images, _PROBE_IMAGES))
    fit_head(run.method, run.loader, run.split.train, head, run.settings.train.seed)
    found = predict_split(run.method, run.loader, run.split.validation, "Validating the probe")
    images = sum(len(each.labels) for each in found.values())
    return Probe(fmean(map(accuracy, found.values())), images) if found else None


def _grey_sample(run: Prepared) -> list[Image.Image]:
    rng = stream(run.settings.train.seed, "survey")
    images = []
    for indices in even_sample(run.split.train, run.loader.labels, _SURVEYED_IMAGES, rng).values():
        for index in indices.tolist():
            with suppress(UnreadableImageError):  # Training will name it.
                images.append(Image.fromarray(run.loader.reader.plain(index)).convert("L"))
    return images


def _orientation(images: Sequence[Image.Image]) -> Iterator[Choice]:
    """Images are mirrored and not turned, unless the 95% interval speaks against that."""
    mirrored, turned = (survey.orientation(images, m) for m in (survey.mirror, survey.quarter_turn))
    if wilson_interval(mirrored, len(images))[0] > _ORIENTED:
        yield Choice(
            settings={"augment.flip": 0.0},
            reason=f"Images are not mirrored: {mirrored:.0%} of them then look less like the "
            "others, where 50% would if left and right did not matter.",
        )
    elif wilson_interval(turned, len(images))[1] < _ORIENTED:
        yield Choice(
            settings={"augment.turn": True},
            reason=f"Images are rotated by any angle: only {turned:.0%} of them look less like "
            "the others after a quarter turn, where 50% would if no side were up.",
        )


def _familiar(run: Prepared, probed: Probe) -> Choice:
    tuning = "fine-tuning is gentle" if run.schedule.steps else "they stay frozen"
    return Choice(
        settings={},
        reason=f"The pretrained features suit this data ({probed}), so {tuning}.",
    )


def _tuning(run: Prepared, probed: Probe, images: Sequence[Image.Image]) -> Iterator[Choice]:
    auto, full = run.settings.auto, run.method.backbone.spec.image_size
    size = full
    if auto.detail and images and (smaller := _smaller_size(images, full, auto.detail)):
        size = smaller["settings"]["model.image_size"]
        yield smaller
    values: dict[str, Any] = {}
    if auto.lr:
        values["optim.lr"] = auto.lr
    if auto.steps:
        share = min(1, (_SIZE_OF_STEPS / size) ** 2) * (run.settings.train.gpu_stretch or 1)
        share *= auto.stretch if size == full // 4 else 1
        values["train.steps"] = max(run.schedule.steps, math.ceil(auto.steps * share))
    if auto.camera:
        values["augment.camera"] = True
    stated = ", ".join(f"{key}={str(value).lower()}" for key, value in values.items())
    if values:
        yield Choice(
            settings=values,
            reason=f"The pretrained features may fall short on this data ({probed}), so "
            f"fine-tuning is stronger: {stated}.",
        )


def _smaller_size(images: Sequence[Image.Image], full: int, most_loss: float) -> Choice | None:
    # The few patches of the smallest input leave none to drop, and less detail to spare.
    for size, limit, more in (
        (full // 4, min(most_loss, _MOST_LOSS_AT_A_QUARTER), {"model.drop_patches": 0.0}),
        (full // 2, most_loss, {}),
    ):
        if (loss := survey.detail_loss(images, size)) <= limit:
            return Choice(
                settings={"model.image_size": size, **more},
                reason=f"The input has {size} pixels, not {full}, which makes steps cheaper and "
                f"loses {loss:.1%} of a typical image's variance.",
            )
    return None
