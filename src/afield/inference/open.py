"""`afield.load`: a run, a model file or an ONNX file. Only the first two import torch."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from afield.config.options import Assignments
from afield.data.images.video import FRAME_COLUMNS, is_video
from afield.data.readers.listing import Listing
from afield.data.readers.unlabelled import read_tables
from afield.data.settings import data_settings
from afield.errors import AfieldError, needing_extras
from afield.files import PathLike
from afield.inference.locate import find_model_file, is_onnx
from afield.inference.prediction import PredictionList
from afield.inference.predictor import Predictor

if TYPE_CHECKING:
    from torch import nn

    from afield.methods.contract import Method


def load(
    run: PathLike,
    *,
    device: str = "auto",
    backbone: "nn.Module | None" = None,
    method: "str | type[Method] | None" = None,
) -> Predictor:
    """Open a run folder, a model file or an exported ONNX file, with no network and no pickle.

    Args:
        run: The folder, its model.safetensors, or a file that ends in .onnx.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps". An ONNX file runs on the CPU.
        backbone: The module again, if the model was trained on your own.
        method: The method again, if it is your own and overrides `forward` or `features`.
    """
    if not isinstance(run, str | os.PathLike):
        raise AfieldError(f"Give one run or model file, not a {type(run).__name__}.")
    if not is_onnx(path := find_model_file(run)):
        with needing_extras(f"The run {run}"):
            from afield.inference.backends import torch as classifier

        return classifier.load(path, device=device, backbone=backbone, method=method)
    if device.strip().lower() not in ("auto", "cpu"):
        raise AfieldError(f"afield runs {path} on the CPU. For '{device}', name the run itself.")
    from afield.inference.backends.onnx import load_onnx

    return load_onnx(path)


def open_model(run: PathLike | Predictor, set: Assignments = None, **options: Any) -> Predictor:
    """RUN or a loaded model, under the `data.*` settings. `options` are those of `load`."""
    return (run if isinstance(run, Predictor) else load(run, **options)).with_settings(set)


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
) -> tuple[Predictor, Any]:
    """A model and its images, each of them as the `data.*` settings say to read them."""
    sources = read_tables(images, data_settings(set, "a prediction"))
    return open_model(run, set, **options), sources


def carried_columns(images: Iterable[Any]) -> list[str]:
    """The columns of the videos, and of all the manifests that `load_with_images` has read."""
    rows: list[Iterable[str]] = [
        each.entries[0].row or () for each in images if isinstance(each, Listing)
    ]
    rows += [FRAME_COLUMNS for each in images if is_video(each)]
    return list(dict.fromkeys(name for row in rows for name in row))
