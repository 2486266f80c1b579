"""Putting domains, backbone, stylization and method together, or refusing with the reason."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from afield.errors import AfieldError
from afield.methods.contract import Method, Task
from afield.models.backbone import Backbone
from afield.models.create import create_backbone
from afield.models.stylization import attach_stylization
from afield.runs.settings import Settings
from afield.seeds import derive_seed


@dataclass(frozen=True)
class Assembly:
    """A backbone that the run's method can work with, and the name of its stylization."""

    settings: Settings
    backbone: Backbone
    stylization: str

    def method(self, classes: Sequence[str], sources: Sequence[str]) -> Method:
        settings = self.settings
        task = Task(
            num_classes=len(classes),
            num_domains=len(sources),
            batch_size=settings.train.batch_size,
            lr=settings.optim.lr,
            weight_decay=settings.optim.weight_decay,
        )
        torch.manual_seed(derive_seed(settings.train.seed, "method"))
        return settings.method_class(self.backbone, task, settings.method)


def assemble(settings: Settings, module: nn.Module | None = None) -> Assembly:
    torch.manual_seed(derive_seed(settings.train.seed, "backbone"))
    backbone = create_backbone(settings.model, settings.convtran, module)
    if settings.method_class.needs.class_token and not backbone.has_class_token:
        raise AfieldError(
            f"--method {settings.method_name} needs a class token after every block, and "
            f"{backbone.spec.name} has none. Use a ViT, T2T-ViT or ConvTran."
        )
    return Assembly(settings, backbone, attach_stylization(backbone, settings.style))


def check_batches(settings: Settings, sources: int, processes: int = 1) -> None:
    """Refuse a method that cannot work on the batches that this run would give it."""
    needs, train, name = settings.method_class.needs, settings.train, settings.method_name
    if sources < needs.sources:
        raise AfieldError(
            f"--method {name} compares domains, so it needs at least {needs.sources} source "
            f"domains, and this run has {sources}. Add a source, or use --method erm."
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
            f"The {processes} processes share each batch, so --batch-size must be a multiple "
            f"of {processes}, not {train.batch_size}."
        )
    if train.batch_size < (least := needs.batch_size * processes):
        raise AfieldError(
            f"--method {name} needs a --batch-size of at least {least}, not {train.batch_size}."
        )
