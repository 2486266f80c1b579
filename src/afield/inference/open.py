"""`afield.load`: a run, a model file or an ONNX file. Only the first two import torch."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afield.config.options import Assignments, parse_assignments
from afield.data.settings import data_settings
from afield.errors import AfieldError, missing_extra
from afield.files import PathLike
from afield.inference.inputs import read_manifests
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
    path = Path(run).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        from afield.inference.backends import torch as classifier

        return classifier.load(run, device=device, backbone=backbone, method=method)
    if device.strip().lower() not in ("auto", "cpu"):
        raise AfieldError(f"afield runs {path} on the CPU. For '{device}', name the run itself.")
    if not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise missing_extra("Running an ONNX file", "onnx onnxruntime", "onnx")
    from afield.inference.backends.onnx import load_onnx

    return load_onnx(path)


def predict(
    run: PathLike, images: Any, *, set: Assignments = None, **options: Any
) -> PredictionList:
    """`afield predict`: unreadable files are logged and left out.

    `set` takes `data.*` settings, such as `data.path_column`. `options` are those of `load`.
    """
    model, sources = load_with_images(run, images, set, **options)
    return PredictionList(model.stream(sources))


def load_with_images(
    run: PathLike, images: Any, set: Assignments, **options: Any
) -> tuple["Predictor", Any]:
    """A model and its images, each of them as the `data.*` settings say to read them."""
    given = parse_assignments(set)
    settings = data_settings(given, "a prediction")
    sources = read_manifests(images, settings)
    model = load(run, **options)
    changed = [name for name in ("intensity", "channels") if f"data.{name}" in given]
    model.preprocessing = replace(model.preprocessing, **{x: getattr(settings, x) for x in changed})
    return model, sources
