"""A trained model as a PyTorch module."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from afield.files import PathLike
from afield.heads import Head
from afield.inference.extract import extract, scoring_order
from afield.inference.locate import find_model_file
from afield.inference.metadata import ModelMetadata
from afield.inference.model_file import describe_model, read_model, save_model
from afield.inference.predictor import ID_LENGTH, Batches, Predictor, Tag
from afield.methods.contract import Method
from afield.models.classifier import ClassifierModule
from afield.runtime.devices import batches_ahead, choose_device
from afield.storage.run_folder import MODEL_NAME


class Classifier(Predictor):
    """A run's model, as `afield.load` returns it. It always computes in float32.

    Attributes:
        module: The torch module, from normalised images to logits.
    """

    file_name = MODEL_NAME

    def __init__(
        self,
        module: ClassifierModule,
        metadata: ModelMetadata,
        device: str = "auto",
        path: Path | None = None,
    ) -> None:
        super().__init__(metadata, module.backbone.spec.image_size, module.feature_width(), path)
        self.device = choose_device(device)
        self.module = module.to(self.device)
        self.depends_on_batch = module.depends_on_batch
        self._batches_ahead = batches_ahead(self.device)

    @property
    def head(self) -> Head | None:
        layer = self.module.head
        if self.depends_on_batch or not self.module.has_linear_head():
            return None
        return Head(*(each.detach().cpu().numpy().copy() for each in (layer.weight, layer.bias)))

    def save(self, path: Path) -> None:
        save_model(path, self.module, self.metadata)

    def _with(self, metadata: ModelMetadata, head: Head | None) -> Self:
        module = self.module
        if head is not None:
            shared = {id(each): each for each in module.children() if each is not module.head}
            module = copy.deepcopy(module, shared)
            module.head.out_features = len(head.bias)
            module.head.weight, module.head.bias = (
                nn.Parameter(torch.tensor(each, dtype=torch.float32))
                for each in (head.weight, head.bias)
            )
        return type(self)(module, metadata, str(self.device))

    def _digest(self) -> str:
        return describe_model(self.module, self.metadata)[0]["sha256"]

    def extract(
        self, batches: Batches[Tag], *, features: bool = True, cached: bool = False
    ) -> Iterator[tuple[Tag, np.ndarray, np.ndarray]]:
        return extract(self.module, batches, features=features, cached=cached)

    def scoring_order(self, count: int) -> tuple[Sequence[int], int]:
        return scoring_order(self.module, count)


def load(
    run: PathLike,
    *,
    device: str = "auto",
    backbone: nn.Module | None = None,
    method: str | type[Method] | None = None,
) -> Classifier:
    """`afield.load` for code that needs the torch module. An ONNX file is refused."""
    path = find_model_file(run)
    module, metadata, digest = read_model(path, backbone, method)
    model = Classifier(module, metadata, device, path)
    model._id = digest[:ID_LENGTH]
    return model
