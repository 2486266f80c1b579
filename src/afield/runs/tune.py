"""Tuning a finished model's backbone on the labelled images of a new site."""

import copy
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from afield.data.loading.reader import CatalogueReader
from afield.inference.backends.torch import Classifier
from afield.inference.image_set import ImageSet
from afield.inference.predictor import Predictor
from afield.inference.scoring import Loader
from afield.methods.contract import MAIN, Batch, Group, Method, Task, Update
from afield.models.classifier import ClassifierModule
from afield.models.create import attention_and_norms
from afield.progress import Progress
from afield.runtime.devices import choose_precision
from afield.runtime.distributed import Runtime
from afield.training.augmentation.settings import AugmentSettings
from afield.training.loop import Callbacks, Trainer, TrainerSettings
from afield.training.optimizers import default_rate
from afield.training.settings import AverageSettings, HeadSettings, OptimSettings, TrainSettings

_BATCH, _EPOCHS, _LEAST_STEPS, _MOST_STEPS = 8, 8, 40, 300
_DROP_PATCHES, _CACHE_GB = 0.5, 1
# The site is the target, so its colours are kept; and nothing says that its images may be mirrored.
_AUGMENT = AugmentSettings(min_area=0.7, flip=0, jitter=0.2, hue=0, grayscale=0)


class _SiteTuning(Method):
    """Cross-entropy under a fixed head, which keeps the classes that have no labels."""

    def __init__(self, model: ClassifierModule, temperature: float, task: Task) -> None:
        super().__init__(model.backbone, task)
        self.model, self.temperature = model, temperature

    def train(self, mode: bool = True) -> Self:
        """Only patch dropout follows the mode: a few images must not replace batch statistics."""
        super().train(False)
        if (dropout := getattr(self.backbone.network, "patch_drop", None)) is not None:
            dropout.train(mode)
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images) / self.temperature

    def groups(self) -> Mapping[str, Group]:
        return {MAIN: Group([self.backbone])}

    def updates(self, batch: Batch) -> Iterator[Update]:
        yield Update(F.cross_entropy(self(batch.images), batch.labels))


def tune_backbone(model: Predictor, images: ImageSet, progress: bool) -> Predictor:
    """A copy with tuned attention and norms, or if it has no attention, a tuned backbone."""
    assert isinstance(model, Classifier)
    module = copy.deepcopy(model.module).requires_grad_(False)
    backbone = module.backbone
    for parameter in attention_and_norms(backbone.network) or backbone.parameters():
        parameter.requires_grad_()
    backbone.drop_patches(_DROP_PATCHES)
    steps = int(np.clip(_EPOCHS * len(images) // _BATCH, _LEAST_STEPS, _MOST_STEPS))
    settings = TrainerSettings(
        TrainSettings(steps=steps, batch_size=_BATCH, balance_classes=True),
        OptimSettings(lr=default_rate(backbone), warmup=0.1, clip=1.0),
        AverageSettings(kind="uniform"),
        HeadSettings(),
        _AUGMENT,
    )
    catalogue, labels = images.catalogue, np.full(len(images.catalogue), -1)
    labels[images.ids] = images.labels
    reader = CatalogueReader(catalogue, model.preprocessing, images.max_unreadable, _CACHE_GB)
    loader = Loader(reader, labels, Runtime(model.device, Progress(progress)))
    if choose_precision("auto", model.device) == "bfloat16":
        backbone.autocast_dtype = torch.bfloat16
    with torch.random.fork_rng(devices=[]):
        method = _SiteTuning(module, model.temperature, Task(len(model.classes), 1))
        Trainer(method.to(model.device), loader, {"site": images.ids}, {}, settings).run(
            Callbacks()
        )
    backbone.autocast_dtype = None
    return Classifier(module.eval(), model.metadata, str(model.device))
