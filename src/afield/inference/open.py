"""`afield.load`: a run, a model file or an ONNX file. Only the first two import torch."""

from typing import TYPE_CHECKING, Any

from afield.files import PathLike
from afield.inference.prediction import PredictionList

if TYPE_CHECKING:
    from torch import nn

    from afield.inference.predictor import Predictor
    from afield.methods.contract import Method


def load(
    run: PathLike,
    *,
    device: str = "auto",
    backbone: "nn.Module | None" = None,
    method: "str | type[Method] | None" = None,
) -> "Predictor":
    """Open a run folder, a model file or an exported ONNX file, with no network and no pickle.

    Args:
        run: The folder, its model.safetensors, or a file that ends in .onnx.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps". An ONNX file runs on the CPU.
        backbone: The module again, if the model was trained on your own.
        method: The method again, if it is your own and overrides `forward` or `features`.
    """
    from afield.inference import classifier

    return classifier.load(run, device=device, backbone=backbone, method=method)


def predict(run: PathLike, images: Any, **options: Any) -> PredictionList:
    """`afield predict`: unreadable files are logged and left out. `options` are those of `load`."""
    return PredictionList(load(run, **options).stream(images))
