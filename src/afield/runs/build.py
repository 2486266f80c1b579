"""Building a run's backbone and method, and refusing combinations that cannot work."""

from collections.abc import Sequence
from dataclasses import asdict

import torch
from torch import nn

from afield.errors import AfieldError
from afield.methods.activations import stages_of
from afield.methods.contract import Method, Task
from afield.models.backbone import Backbone
from afield.models.create import create_backbone
from afield.models.spec import BackboneSpec
from afield.models.stylization import attach_stylization
from afield.runs.settings import Settings
from afield.seeds import derive_seed
from afield.storage.migrations.backbone import UNRECORDED, as_first_built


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
