"""A pretrained backbone's features, with no training."""

from typing import Any

import numpy as np
import torch

from afield.config.options import Assignments, build_section
from afield.config.sizes import ImageSize
from afield.data.settings import DataSettings, data_settings
from afield.files import PathLike
from afield.inference.backends.torch import Classifier
from afield.inference.metadata import ModelMetadata
from afield.inference.predictor import refuse
from afield.models.classifier import ClassifierModule
from afield.models.create import create_backbone
from afield.models.settings import DEFAULT_BACKBONE, ModelSettings
from afield.progress import Progress

_PATCH_GRID = 16


def embed(
    images: Any,
    *,
    backbone: PathLike | None = None,
    weights: PathLike | None = None,
    image_size: ImageSize | None = None,
    device: str | None = None,
    set: Assignments = None,
    progress: bool = True,
) -> np.ndarray:
    """A backbone's features: a float32 row for each image. They go through the feature cache.

    A ViT's are its class token and the mean of its patch tokens. An unreadable image is an error.

    Args:
        images: What `predict` takes.
        set: `data.intensity` and `data.channels`.
    """
    settings = data_settings(set, "features")
    model = feature_extractor(settings, backbone, weights, image_size, device)
    rows = []
    with Progress(progress).task("Computing features", None) as advance:
        for output in model.outputs(images, refuse, cached=True):
            rows.append(output.features)
            advance(1)
    return np.array(rows, np.float32).reshape(len(rows), model.num_features)


def feature_extractor(
    settings: DataSettings,
    backbone: PathLike | None = None,
    weights: PathLike | None = None,
    image_size: ImageSize | None = None,
    device: str | None = None,
) -> Classifier:
    """A backbone as a model whose head is not to be used."""
    values = {
        "backbone": backbone or DEFAULT_BACKBONE,
        "weights": weights,
        "image_size": image_size,
    }
    model = build_section(
        ModelSettings, "model", values | {"pool": "token+mean", "patch_grid": _PATCH_GRID}
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # For a backbone that has no pretrained weights.
        module = ClassifierModule(create_backbone(model), 1)
    metadata = ModelMetadata((), (), settings.intensity, channels=settings.channels)
    return Classifier(module.eval(), metadata, device or "auto")
