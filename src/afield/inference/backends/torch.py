"""A trained model as a PyTorch module."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import nn

from afield.files import PathLike
from afield.inference.extract import extract, scoring_order
from afield.inference.metadata import ModelMetadata
from afield.inference.model_file import find_model_file, load_model
from afield.inference.predictor import Batches, Predictor, Tag
from afield.methods.contract import Method
from afield.runtime.devices import batches_ahead, choose_device


class Classifier(Predictor):
    """A run's model, as `afield.load` returns it. It always computes in float32.

    Attributes:
        module: The torch module, from normalised images to logits.
    """

    def __init__(
        self, module: Method, card: ModelMetadata, device: str = "auto", path: Path | None = None
    ) -> None:
        super().__init__(card, module.backbone.spec.image_size, module.feature_width(), path)
        self.device = choose_device(device)
        self.module = module.to(self.device)
        self.depends_on_batch = module.depends_on_batch
        self._batches_ahead = batches_ahead(self.device)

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
    return Classifier(*load_model(path, backbone, method), device, path)
