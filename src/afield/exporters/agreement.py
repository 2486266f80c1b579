"""Comparing an ONNX file with its model, and the images on which it is calibrated and checked."""

import logging
from collections.abc import Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from afield.data.images.preprocess import resize
from afield.data.images.read import UnreadableImageError
from afield.data.loading.threads import or_error
from afield.data.readers.unlabelled import list_images
from afield.errors import AfieldError
from afield.inference.backends.onnx import OnnxClassifier
from afield.inference.image_set import source_images
from afield.inference.predictor import Predictor
from afield.seeds import stream

log = logging.getLogger(__name__)

# Of a probability. Resizing may round a pixel the other way; nothing else may differ.
_TOLERANCE_UNRESIZED, _TOLERANCE_RESIZED = 1e-3, 0.05
# Of the mean over images, since one image near a boundary may move far.
_TOLERANCE_INT8 = 0.05
_TOLERANCE_NOVELTY = 0.2
_COUNT = 96
_DISCS = 300


class Agreement(NamedTuple):
    """The largest difference of a probability, and the fraction of equal labels, on `images`."""

    difference: float
    same_label: float
    images: int


def check_float(exported: OnnxClassifier, model: Predictor) -> Agreement:
    """Raise unless the graph computes what the model does, its own resizing included."""
    size = model.preprocessing.size
    found: list[tuple[float, bool]] = []
    trials = [
        (drawn_images(3, size, size), _TOLERANCE_UNRESIZED),
        (drawn_images(1, 2 * size + 5, size + 9), _TOLERANCE_RESIZED),
        (drawn_images(2, size // 2 + 1, 3 * size), _TOLERANCE_RESIZED),
    ]
    for images, tolerance in trials:
        differences, same, _ = _compare(exported, model, images)
        if not differences.max() <= tolerance:
            raise AfieldError(
                f"The export's probabilities differ from PyTorch's by {differences.max():.3g}, "
                "so nothing was written."
            )
        found += zip(differences, same, strict=True)
    differences, same = np.transpose(found)
    return Agreement(float(differences.max()), float(same.mean()), len(same))


def check_int8(
    exported: OnnxClassifier, model: Predictor, images: Sequence[np.ndarray]
) -> Agreement:
    """Raise if the probabilities of these preprocessed images have moved too far."""
    differences, same, rise = _compare(exported, model, images)
    if not differences.mean() <= _TOLERANCE_INT8:
        raise AfieldError(
            f"In int8, the probabilities differ from PyTorch's by {differences.mean():.3f} on "
            f"average, over the limit of {_TOLERANCE_INT8}, and {np.sum(~same)} of {len(same)} "
            "labels change, so nothing was written. Export without --int8."
        )
    if rise > _TOLERANCE_NOVELTY:
        log.warning(
            f"In int8, novelty rises by {rise:.2f}, so familiar images may look shifted. "
            "Where that matters, export without --int8."
        )
    return Agreement(float(differences.max()), float(same.mean()), len(same))


def _compare(
    exported: OnnxClassifier, model: Predictor, images: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, float]:
    """By image, the largest difference of a probability and whether the label is equal.

    Last comes the median rise in novelty.
    """
    size = exported.scoring_order(0)[1]
    batches = (images[start : start + size] for start in range(0, len(images), size))
    runs = (exported.run(["probabilities", "logits", "features"], batch) for batch in batches)
    found, logits, features = map(np.concatenate, zip(*runs, strict=True))
    resized = [np.asarray(resize(Image.fromarray(x), model.preprocessing.size)) for x in images]
    expected = [model.decide(output) for output in model.score(resized)]
    exact = np.array([list(each.probabilities.values()) for each in expected])
    labels = model.target.predict(logits)
    same = [model.classes[x] == each.label for x, each in zip(labels, expected, strict=True)]
    if (present := model.target.present(logits)) is not None:
        given = (list(compress(model.classes, row)) for row in present)
        same = [labels == each.labels for labels, each in zip(given, expected, strict=True)]
    rise = 0.0
    if (novelty := model.metadata.novelty(features)) is not None:
        rise = float(np.median(novelty - [each.novelty for each in expected]))
    return np.abs(found - exact).max(axis=1), np.array(same), rise


def sample_images(model: Predictor, images: Any = None) -> list[np.ndarray]:
    """Some of `images`, or else of the run's sources, or else drawn ones, all preprocessed."""
    if images is not None:
        if sample := _draw(model, [each.image for each in list_images(images)]):
            return sample
        raise AfieldError("None of --images can be read. Check the paths.")
    sources = source_images(model.path.parent, 2 * _COUNT, stream("export")) if model.path else []
    if sample := _draw(model, sources):
        return sample
    log.warning(
        "The run's images are not at hand, so the int8 file is calibrated and checked on random "
        "patterns, and may seem to find new domains. Pass some real images with --images."
    )
    return drawn_images(_COUNT, model.preprocessing.size, model.preprocessing.size)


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


def _draw(model: Predictor, sources: Sequence[Any]) -> list[np.ndarray]:
    shuffled = (sources[place] for place in stream("export").permutation(len(sources)))
    decoded = map(or_error(model.preprocessing), shuffled)
    return list(islice((x for x in decoded if not isinstance(x, UnreadableImageError)), _COUNT))
