"""What runs will cost on this machine, from timing a step of each distinct model on noise."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from afield.config.sizes import height_width
from afield.data.loading.sampling import Sampler
from afield.inference.extract import evaluating
from afield.methods.contract import Batch
from afield.models.backbone import set_precision
from afield.runs.prepare import build_backbone, build_method, precision_of
from afield.runs.settings import Settings
from afield.runtime.devices import choose_device, repeatable
from afield.studies.sweep.expansion import PlannedRun
from afield.studies.sweep.preflight import DatasetInfo, quiet, sources_of, without_download
from afield.training.optimizers import attention_for
from afield.training.schedule import Schedule

_BYTES_BESIDE_THE_MODEL = 100_000


@dataclass(frozen=True)
class Cost:
    """Seconds per training image and per scored image, and the size of the model file."""

    training: float
    scoring: float
    model_bytes: int


def estimate(
    runs: Sequence[PlannedRun],
    datasets: dict[str, DatasetInfo],
    kept: int | None,
    device: str | None,
) -> tuple[float, int]:
    """Seconds on one device, decoding aside, and bytes on disk if only `kept` models stay."""
    costs: dict[tuple[object, ...], Cost] = {}
    seconds = model_bytes = 0.0
    for run in runs:
        settings = run.settings(device=device)
        model = settings.model
        key = model.backbone, model.image_size, settings.convtran, settings.method_name
        if key not in costs:
            costs[key] = _measure(settings)
        trained, scored = _images(settings, datasets[run.dataset])
        seconds += trained * costs[key].training + scored * costs[key].scoring
        model_bytes += costs[key].model_bytes
    fraction = 1 if kept is None else min(kept / max(len(runs), 1), 1)
    return seconds, round(model_bytes * fraction) + len(runs) * _BYTES_BESIDE_THE_MODEL


def _images(settings: Settings, found: DatasetInfo) -> tuple[float, float]:
    train, data = settings.train, settings.data
    sizes = [found.sizes[name] for name in sources_of(settings, replace(found, inputs=None))]
    validation = [min(int(size * data.validation), data.max_validation or size) for size in sizes]
    pools = [np.empty(size - aside, bool) for size, aside in zip(sizes, validation, strict=True)]
    sampler = Sampler(pools, train.sampling, train.batch_size, train.max_domains, seed=0)
    schedule = Schedule.of(train, settings.average, sampler)
    evaluations = math.ceil(schedule.steps / schedule.eval_every) + schedule.eval_first
    evaluations += settings.head.fit and bool(schedule.steps)  # The probe is validated too.
    held_out = sum(found.sizes[name] for name in settings.domains.holdout)
    scored = evaluations * (sum(validation) + held_out * train.track_holdout) + held_out
    head = settings.head
    fitted = min(head.images, sum(sizes)) + head.views if head.fit else 0
    if head.fit and head.whiten:  # The head is fitted again after training.
        fitted *= 1 + bool(schedule.steps)
    return schedule.steps * sampler.images_per_step, scored + fitted


def _measure(settings: Settings) -> Cost:
    device, offline = choose_device(settings.train.device), without_download(settings)
    with repeatable(device, exact=False, threads=settings.train.threads), quiet():
        method = build_method(offline, build_backbone(offline)[0], "ab", "abc").to(device)
        set_precision(method, precision_of(settings, method, device))
        each = 2 if device.type == "cpu" else max(2, min(settings.train.batch_size, 32))
        size = method.backbone.spec.image_size
        images = torch.randn(3 * each, 3, *height_width(size), device=device)
        domains = torch.arange(3, device=device).repeat_interleave(each)

        def step() -> None:
            rng, ids = np.random.default_rng(0), torch.zeros_like(domains)
            batch = Batch(images, domains % 2, domains, (each,) * 3, 0, rng, (0, 1, 2), ids)
            with attention_for(method):
                for update in method.updates(batch):
                    update.loss.backward()
            update.loss.item()

        def score() -> None:
            with evaluating(method):
                method(images).sum().item()

        seconds = []
        for action in (score, step, score) if device.type == "cpu" else (step, score) * 2:
            began = time.perf_counter()
            action()
            seconds.append((time.perf_counter() - began) / len(images))
    stored = sum(tensor.nbytes for tensor in method.state_dict().values())
    return Cost(training=seconds[-2], scoring=seconds[-1], model_bytes=stored)
