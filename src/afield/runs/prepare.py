"""The first stage of a run: check and split the data, and build the untrained model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from afield.data.checks.screening import Screening
from afield.data.images.levels import choose_intensity
from afield.data.loading.reader import CatalogueReader
from afield.data.splits.split import Split, split_data, split_leaks, with_in_domain_test
from afield.inference.metadata import ModelMetadata
from afield.inference.scoring import Loader
from afield.methods.contract import Method
from afield.models.backbone import set_precision
from afield.progress import Progress
from afield.runs.build import build_backbone, build_method, check_batches
from afield.runs.domains import choose_domains
from afield.runs.effects import (
    ignored_settings,
    warn_of_ignored,
    warn_of_lost_classes,
)
from afield.runs.inputs import RunInputs
from afield.runs.settings import Settings
from afield.runtime.context import Runtime
from afield.runtime.devices import choose_device, choose_precision, repeatable
from afield.runtime.distributed import init_distributed
from afield.training.optimizers import default_rate
from afield.training.schedule import Schedule, sampler_for
from afield.training.settings import TrainSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedData:
    """The checked and split data of a run. `settings` are the effective ones."""

    settings: Settings
    screening: Screening
    split: Split
    loader: Loader
    metadata: ModelMetadata


@dataclass(frozen=True)
class Prepared(PreparedData):
    """A run that is ready to train."""

    method: Method
    schedule: Schedule
    stylization: str
    precision: str
    ignored: dict[str, str]  # By key, the settings that have no effect, and what happens instead.


@contextmanager
def start_runtime(train: TrainSettings, progress: bool = True) -> Iterator[Runtime]:
    """The runtime that the stages need: its device chosen, its processes joined, kernels fixed."""
    with (
        init_distributed(choose_device(train.device)) as (distributed, device),
        repeatable(device, train.exact, train.threads),
    ):
        yield Runtime(
            device, Progress(progress and distributed.is_main), distributed, train.workers
        )


def prepare(inputs: RunInputs, settings: Settings, runtime: Runtime) -> Prepared:
    sources, _ = choose_domains(inputs.catalogue, settings.domains)
    check_batches(settings, len(sources), runtime.distributed.size)
    backbone, stylization = build_backbone(settings, inputs.module)
    if settings.optim.lr is None:
        settings = settings.with_values({"optim.lr": default_rate(backbone)})

    # Up to here no image has been read, so a wrong setting fails at once.
    data = prepare_data(inputs, settings, runtime, backbone.spec.image_size)
    sampler = sampler_for(settings.train, data.split.train, data.loader.labels)
    schedule = Schedule.of(settings.train, settings.average, sampler)
    classes, size = data.metadata.classes, {"steps": schedule.steps, "num_images": sampler.images}
    method = build_method(settings, backbone, classes, sources, **size).to(runtime.device)
    precision = precision_of(settings, method, runtime.device)
    set_precision(method, precision)
    ignored = ignored_settings(settings, method, schedule.steps)
    warn_of_ignored(settings, method, ignored)
    warn_of_lost_classes(settings, classes)
    return Prepared(
        **vars(data),
        method=method,
        schedule=schedule,
        stylization=stylization,
        precision=precision,
        ignored=ignored,
    )


def prepare_data(
    inputs: RunInputs, settings: Settings, runtime: Runtime, image_size: int
) -> PreparedData:
    data = settings.data
    sources, holdout = choose_domains(inputs.catalogue, settings.domains)
    screening = inputs.screener.screen(data, [*sources, *holdout], runtime.progress.shown)
    warn = log.warning if runtime.distributed.is_main else log.debug
    for problem in screening.problems:
        warn("%s", problem.message)
    split = split_data(screening, sources, holdout, data, settings.train.seed)
    for problem in split_leaks(screening, split):
        warn("%s", problem.message)
        screening = replace(screening, problems=(*screening.problems, problem))
    if settings.domains.in_domain_test:
        split = with_in_domain_test(split)
    catalogue = screening.catalogue
    training = np.concatenate(list(split.train.values()))
    if settings.stored:
        intensity = settings.stored["settings"]["data"]["intensity"]
    else:
        intensity = choose_intensity(catalogue, training, data.intensity, data.channels)
    if intensity != data.intensity:
        settings = settings.with_values({"data.intensity": intensity})
        runtime.progress.say(
            f"The pixel values tell the classes apart, so all images share one scale: {intensity}."
        )
    metadata = ModelMetadata(
        catalogue.classes_of(sources), tuple(sources), intensity, channels=data.channels
    )

    preprocessing = metadata.preprocessing(image_size)
    reader = CatalogueReader(catalogue, preprocessing, data.max_unreadable, data.cache_gb)
    loader = Loader(reader, catalogue.labels_for(metadata.classes), runtime)
    return PreparedData(settings, screening, split, loader, metadata)


def precision_of(settings: Settings, method: Method, device: torch.device) -> str:
    plain_loss = method.is_separable() and not method.needs.second_order
    return choose_precision(settings.train.precision, device, plain_loss)
