"""The first stage of a run: check and split the data, and build the untrained model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from afield.config.sizes import ImageSize, width_height
from afield.data.checks.screening import Screening
from afield.data.images.levels import choose_intensity
from afield.data.loading.reader import CatalogueReader
from afield.data.splits.split import Split, split_data, split_leaks, with_in_domain_test
from afield.errors import AfieldError, listing
from afield.inference.metadata import ModelMetadata
from afield.inference.scoring import Loader
from afield.methods.activations import stages_of
from afield.methods.built_in import BUILT_IN
from afield.methods.contract import Method, Task
from afield.methods.registry import built_in_method
from afield.models.backbone import Backbone, set_precision
from afield.models.create import create_backbone
from afield.models.spec import BackboneSpec
from afield.models.stylization import attach_stylization
from afield.progress import Progress
from afield.runs.aspect import common_aspect, with_aspect
from afield.runs.effects import ignored_settings, warn_of_ignored, warn_of_lost_classes
from afield.runs.inputs import RunInputs, choose_domains
from afield.runs.settings import Settings
from afield.runtime.devices import choose_device, choose_precision, repeatable
from afield.runtime.distributed import Runtime, init_distributed
from afield.seeds import derive_seed
from afield.storage.migrations.backbone import UNRECORDED, as_first_built
from afield.training.optimizers import default_rate
from afield.training.schedule import Schedule, sampler_for
from afield.training.settings import TrainSettings

log = logging.getLogger(__name__)

# A tiled model's backbone is frozen, and its tiles are square.
FOR_TILES: dict[str, Any] = {"train.steps": 0, "augment.check": False, "model.keep_aspect": False}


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
    if settings.tiles.size:
        settings = _for_tiles(settings)
    sources, _ = choose_domains(inputs.catalogue, settings.domains)
    check_batches(settings, len(sources), runtime.distributed.size)
    if inputs.catalogue.multi_label and not settings.method_class.multi_label:
        able = (name for name in BUILT_IN if built_in_method(name).multi_label)
        raise AfieldError(
            f"--method {settings.method_name} needs one class for each image, and this data is "
            f"multi-label. Use {listing(able, 20)}; or train on one label, with data.positive."
        )
    backbone, stylization = build_backbone(settings, inputs.module)
    if settings.optim.lr is None:
        settings = settings.with_values({"optim.lr": default_rate(backbone)})

    # Up to here no image has been read, so a wrong setting fails at once.
    data = prepare_data(inputs, settings, runtime, backbone.spec.image_size)
    if inputs.module is None and (oblong := _oblong(data, backbone)):
        data, backbone, stylization = oblong
    return with_model(data, backbone, stylization)


def with_model(data: PreparedData, backbone: Backbone, stylization: str) -> Prepared:
    settings, sources, runtime = data.settings, data.metadata.sources, data.loader.runtime
    sampler = sampler_for(settings.train, data.split.train, data.loader.strata)
    schedule = Schedule.of(settings.train, settings.average, sampler)
    classes, size = data.metadata.classes, {"steps": schedule.steps, "num_images": sampler.images}
    method = build_method(settings, backbone, classes, sources, **size).to(runtime.device)
    precision = precision_of(settings, method, runtime.device)
    set_precision(method, precision)
    ignored = ignored_settings(settings, method, schedule.steps)
    warn_of_ignored(settings, method, ignored)
    warn_of_lost_classes(settings, classes)
    return Prepared(
        **{each.name: getattr(data, each.name) for each in fields(PreparedData)},
        method=method,
        schedule=schedule,
        stylization=stylization,
        precision=precision,
        ignored=ignored,
    )


def rebuilt(
    data: PreparedData, values: dict[str, Any], module: nn.Module | None = None
) -> tuple[PreparedData, Backbone, str]:
    """The same split, with the reader, backbone and stylization of other settings."""
    settings, old = data.settings.with_values(values), data.loader.reader
    backbone, stylization = build_backbone(settings, module)
    how = data.metadata.preprocessing(backbone.spec.image_size)
    reader = CatalogueReader(old.catalogue, how, old.max_unreadable, settings.data.cache_gb)
    loader = replace(data.loader, reader=reader)
    return replace(data, settings=settings, loader=loader), backbone, stylization


def allows_tiles(settings: Settings) -> bool:
    return settings.method_name == "erm" and settings.style.name == "none"


def _for_tiles(settings: Settings) -> Settings:
    if not allows_tiles(settings):
        raise AfieldError(
            "--tile fits a head on a frozen backbone, so it takes no --method or --stylize. "
            "Leave one or the other out."
        )
    if settings.train.steps and "train.steps" in settings.given:
        log.warning("With --tile the backbone is not fine-tuned, so --steps has no effect.")
    return settings.with_values(FOR_TILES)


def _oblong(data: PreparedData, backbone: Backbone) -> tuple[PreparedData, Backbone, str] | None:
    """The run with an input in the shape of its sources, if they are oblong and no size is set."""
    settings, side, reader = data.settings, backbone.spec.image_size, data.loader.reader
    if settings.stored or settings.model.image_size or not settings.model.keep_aspect:
        return None
    aspect = common_aspect(reader, np.concatenate(list(data.split.train.values())))
    if not aspect or not isinstance(side, int):
        return None
    if (size := with_aspect(side, aspect, backbone.patch_size)) == side:
        return None
    shape = (
        f"{aspect:.1f} times as wide as high"
        if aspect > 1
        else f"{1 / aspect:.1f} times as high as wide"
    )
    try:
        oblong = rebuilt(data, {"model.image_size": size})
    except AfieldError as error:
        log.warning(f"The images are {shape}, and are squeezed into a square: {error}")
        return None
    data.loader.runtime.progress.say(
        f"The images are {shape}, so the input is {size} pixels. --image-size {side} is a square."
    )
    return oblong


def prepare_data(
    inputs: RunInputs, settings: Settings, runtime: Runtime, image_size: ImageSize
) -> PreparedData:
    data = settings.data
    sources, holdout = choose_domains(inputs.catalogue, settings.domains)
    screening = inputs.screener.screen(data, [*sources, *holdout], runtime.progress.shown)
    warn = log.warning if runtime.distributed.is_main else log.debug
    for problem in screening.problems:
        warn("%s", problem.message)
    linked, how = screening, data
    if data.links_near_duplicates and (settings.stored or {}).get("cropped_copies_only"):
        linked = screening.with_cropped_copies_linked(sources)
        how = replace(data, group_near_duplicates=False)
    split = split_data(linked, sources, holdout, how, settings.train.seed)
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
    # On a CPU, a strided bfloat16 convolution of a 1 × 1 map gets a wrong gradient.
    tiny = device.type == "cpu" and min(width_height(method.backbone.spec.image_size)) <= 32
    if tiny and settings.train.precision == "auto":
        return "float32"
    plain_loss = method.is_separable() and not method.needs.second_order
    return choose_precision(settings.train.precision, device, plain_loss)


def build_backbone(settings: Settings, module: nn.Module | None = None) -> tuple[Backbone, str]:
    """A backbone that the run's method can work with, and the name of its stylization."""
    stored = settings.stored and settings.stored.get("backbone")
    if stored == UNRECORDED:
        today = create_backbone(settings.model, settings.convtran, module)
        tune = None if today.fresh and settings.model.tune == "attention" else settings.model.tune
        stored = as_first_built(asdict(today.spec), today.network, tune)
    torch.manual_seed(derive_seed(settings.train.seed, "backbone"))
    spec = BackboneSpec.from_json(stored["spec"]) if stored else None
    backbone = create_backbone(settings.model, settings.convtran, module, spec)
    parameters = dict(backbone.network.named_parameters())
    if stored:
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in stored["trainable"])
    backbone.trainable = [name for name, each in parameters.items() if each.requires_grad]
    if settings.method_class.needs.class_token and not backbone.has_class_token:
        raise AfieldError(
            f"--method {settings.method_name} needs a class token after every block, and "
            f"{backbone.spec.name} has none. Use a ViT, T2T-ViT or ConvTran."
        )
    if settings.method_class.needs.activations:
        stages_of(backbone)  # It refuses a backbone that has none.
    return backbone, attach_stylization(backbone, settings.style)


def build_method(
    settings: Settings,
    backbone: Backbone,
    classes: Sequence[str],
    sources: Sequence[str],
    **size: int,
) -> Method:
    """`size` is the task's `steps` and `num_images`."""
    train, optim = settings.train, settings.optim
    task = Task(
        len(classes), len(sources), train.batch_size, optim.lr or 0.0, optim.weight_decay, **size
    )
    torch.manual_seed(derive_seed(train.seed, "method"))
    return settings.method_class(backbone, task, settings.method)


def check_batches(settings: Settings, sources: int, processes: int = 1) -> None:
    """Refuse a method that cannot work on the batches that this run would give it."""
    needs, train, name = settings.method_class.needs, settings.train, settings.method_name
    if sources < needs.sources:
        raise AfieldError(
            f"--method {name} compares domains, so it needs at least {needs.sources} source "
            f"domains, and this run has {sources}. Add a source, or use --method erm."
        )
    if needs.max_sources and sources > needs.max_sources:
        raise AfieldError(
            f"--method {name} holds a network for each source, so it takes at most "
            f"{needs.max_sources}, and this run has {sources}. Choose some with --source."
        )
    if train.max_domains < needs.sources:
        raise AfieldError(f"--method {name} needs train.max_domains of {needs.sources} or more.")
    if needs.by_domain and train.sampling == "pooled":
        raise AfieldError(
            f"--method {name} needs a batch from each domain, and this recipe pools the sources. "
            "Add --set train.sampling=balanced."
        )
    if train.batch_size % processes:
        raise AfieldError(
            f"The {processes} processes divide each batch, so --batch-size must be a multiple "
            f"of {processes}, not {train.batch_size}."
        )
    if train.batch_size < (least := needs.batch_size * processes):
        raise AfieldError(
            f"--method {name} needs a --batch-size of at least {least}, not {train.batch_size}."
        )
