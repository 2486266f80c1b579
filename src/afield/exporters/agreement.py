"""Comparing a float32 ONNX file with its model."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from afield.config.sizes import height_width
from afield.data.images.preprocess import resize
from afield.errors import AfieldError
from afield.inference.backends.onnx import OnnxClassifier
from afield.inference.pooling import TilePooling
from afield.inference.predictor import Predictor
from afield.seeds import stream

# Of a probability. Resizing may round a pixel the other way; nothing else may differ.
_TOLERANCE_UNRESIZED, _TOLERANCE_RESIZED = 1e-3, 0.05
_DISCS, _TILES = 300, 6


class Agreement(NamedTuple):
    """The largest difference of a probability, and the fraction of equal labels, on `images`."""

    difference: float
    same_label: float
    images: int


def check_float(exported: OnnxClassifier, model: Predictor) -> Agreement:
    """Raise unless the graph computes what the model does, its own resizing included."""
    height, width = height_width(model.preprocessing.size)
    found: list[tuple[float, bool]] = []
    trials = [
        (drawn_images(3, height, width), _TOLERANCE_UNRESIZED),
        (drawn_images(1, 2 * height + 5, width + 9), _TOLERANCE_RESIZED),
        (drawn_images(2, height // 2 + 1, 3 * width), _TOLERANCE_RESIZED),
    ]
    for images, tolerance in trials[: 1 if exported.fixed_size else None]:
        differences, same = _compare(exported, model, images)
        if not differences.max() <= tolerance:
            raise AfieldError(
                f"The export's probabilities differ from PyTorch's by {differences.max():.3g}, "
                "so nothing was written."
            )
        found += zip(differences, same, strict=True)
    if model.metadata.pooling:
        _check_pooling(exported, model.metadata.pooling, drawn_images(_TILES, height, width))
    differences, same = np.transpose(found)
    return Agreement(float(differences.max()), float(same.mean()), len(same))


def _check_pooling(exported: OnnxClassifier, pooling: TilePooling, tiles: list[np.ndarray]) -> None:
    (found,), logits, features = exported.run(["probabilities", "logits", "features"], tiles)
    expected = exported.target.probabilities(logits[pooling.chosen(features)].mean(axis=0))
    if not np.abs(found - expected).max() <= _TOLERANCE_UNRESIZED:
        raise AfieldError("The export pools tiles otherwise than afield, so nothing was written.")


def _compare(
    exported: OnnxClassifier, model: Predictor, images: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """By image, the largest difference of a probability and whether the label is equal."""
    size = 1 if model.metadata.pooling else exported.scoring_order(0)[1]
    batches = (images[start : start + size] for start in range(0, len(images), size))
    runs = (exported.run(["probabilities", "logits"], batch) for batch in batches)
    found, logits = map(np.concatenate, zip(*runs, strict=True))
    resized = [np.asarray(resize(Image.fromarray(x), model.preprocessing.size)) for x in images]
    expected = [model.decide(output) for output in model.score(resized)]
    exact = np.array([list(each.probabilities.values()) for each in expected])
    labels = model.target.predict(logits)
    same = [model.classes[x] == each.label for x, each in zip(labels, expected, strict=True)]
    if (present := model.target.present(logits)) is not None:
        given = (list(compress(model.classes, row)) for row in present)
        same = [labels == each.labels for labels, each in zip(given, expected, strict=True)]
    return np.abs(found - exact).max(axis=1), np.array(same)


def drawn_images(count: int, height: int, width: int) -> list[np.ndarray]:
    """Overlapping discs of all sizes: the dead leaves model, which has a photo's statistics."""
    rng, images = stream("export", height, width), []
    for _ in range(count):
        image = Image.new("RGB", (width, height), "grey")
        canvas, palette = ImageDraw.Draw(image), rng.integers(0, 256, (4, 3))
        for rank in range(1, _DISCS):
            centre, radius = rng.random(2) * (width, height), max(width, height) / 2 / rank**0.6
            colour = rng.dirichlet([0.3] * len(palette)) @ palette
            canvas.circle(centre.tolist(), radius, tuple(colour.astype(int).tolist()))
        images.append(np.asarray(image))
    return images
