"""How accuracy falls when images are blurred, noisy, of another colour or at another scale."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from afield.config.sizes import size_of
from afield.data.images.preprocess import resize
from afield.data.loading.threads import chunks, or_error
from afield.inference.image_set import ImageSet
from afield.inference.predictor import Decoded, Predictor
from afield.inference.tiled import TiledImage
from afield.progress import Progress
from afield.seeds import stream

MOST_IMAGES = 200  # Each goes through the model nine times.
_COST_OF_TILED = 10  # A tiled model is tested on that many times fewer.
LEVELS = ("mild", "strong")


def _blur(pixels: np.ndarray, amount: float, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(
        Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(amount * min(pixels.shape[:2])))
    )


def _noise(pixels: np.ndarray, amount: float, rng: np.random.Generator) -> np.ndarray:
    return pixels + rng.normal(0, 255 * amount, pixels.shape)


def _colour(pixels: np.ndarray, amount: float, rng: np.random.Generator) -> np.ndarray:
    """One channel is stronger, one weaker, and the gamma is higher or lower."""
    gains, gamma = 1 + amount * rng.permutation([-1, 0, 1]), (1 + 2 * amount) ** rng.choice([-1, 1])
    return 255 * gains * (pixels / 255) ** gamma


def _scale(pixels: np.ndarray, factor: float, rng: np.random.Generator) -> np.ndarray:
    """Everything is smaller, and the edge is repeated around it."""
    height, width = (max(1, round(factor * side)) for side in pixels.shape[:2])
    small = np.asarray(resize(Image.fromarray(pixels), size_of(width, height)))
    spare = np.subtract(pixels.shape, small.shape)
    return np.pad(small, np.c_[spare // 2, spare - spare // 2], mode="edge")


_CORRUPTIONS = {
    "blur": (_blur, (0.01, 0.03)),
    "noise": (_noise, (0.04, 0.12)),
    "colour": (_colour, (0.1, 0.3)),
    "scale": (_scale, (0.7, 0.4)),
}
_CASES = [(name, level) for name in _CORRUPTIONS for level in range(len(LEVELS))]


def predict_corrupted(
    model: Predictor, images: ImageSet, count: int = MOST_IMAGES, *, progress: bool = True
) -> np.ndarray:
    """A row for each of `count` images: its class, its prediction, and that under each corruption.

    The images are spread evenly over the model's classes.
    """
    assert images.labels is not None
    known = stream("robustness").permutation(np.flatnonzero(images.labels >= 0))
    labels = images.labels[known]
    order = np.argsort(labels, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    drawn = known[np.sort(order[np.argsort(ranks, kind="stable")[:count]])].tolist()

    if model.metadata.pooling is not None:
        return _tile_by_tile(model, images, drawn[: max(count // _COST_OF_TILED, 2)], progress)

    @or_error
    def read(row: int) -> np.ndarray:
        return model.preprocessing(images.catalogue.source(images.ids[row]))

    rows = [np.zeros((0, 2 + len(_CASES)), int)]
    with Progress(progress).task("Testing robustness", len(drawn)) as advance:
        for batch in chunks(drawn, model.scoring_order(len(drawn))[1]):
            pixels = {row: x for row in batch if isinstance(x := read(row), np.ndarray)}
            if pixels:
                ids, clean = images.ids[list(pixels)].tolist(), list(pixels.values())
                views = [clean, *(_corrupt(ids, clean, *case) for case in _CASES)]
                scored = model.extract(enumerate(views), features=False, cached=True)
                predicted = (model.target.predict(logits) for _, logits, _ in scored)
                rows.append(np.stack([images.labels[list(pixels)], *predicted], axis=1))
            advance(len(batch))
    return np.concatenate(rows)


def _tile_by_tile(
    model: Predictor, images: ImageSet, drawn: list[int], progress: bool
) -> np.ndarray:
    """Each tile is corrupted as a whole image would be."""
    assert images.labels is not None
    pooling = model.metadata.pooling
    assert pooling is not None
    views = [(int(images.ids[row]), case) for row in drawn for case in (None, *_CASES)]

    def decode(view: tuple[int, Any]) -> Decoded:
        (index, case), how = view, model.preprocessing
        image = TiledImage(images.catalogue.source(index), pooling.tiling, how)
        if case:
            image.change = lambda tile: _corrupt([index], [tile], *case)[0]
        return image, None

    sources = (images.catalogue.source(index) for index, _ in views)
    with model.progress("Testing robustness", sources, None, progress) as (_, counting):
        scored = model.map(decode, views, cached=True, serial=True, **counting)
        labels = [
            model.target.predict(x[0][None])[0] if isinstance(x, tuple) else -1 for x in scored
        ]
    rows = np.c_[images.labels[drawn], np.reshape(labels, (-1, 1 + len(_CASES)))].astype(int)
    return rows[(rows >= 0).all(axis=1)]


def robustness_table(parts: Iterable[np.ndarray]) -> dict[str, Any] | None:
    """From `predict_corrupted`: `images`, `clean`, and `corrupted` by kind and level."""
    rows = np.concatenate(list(parts))
    if not len(rows):
        return None
    right = rows[:, 1:] == rows[:, :1]
    recalls = [right[rows[:, 0] == label].mean(axis=0) for label in np.unique(rows[:, 0])]
    clean, *others = np.mean(recalls, axis=0).tolist()
    corrupted: dict[str, dict[str, float]] = {name: {} for name in _CORRUPTIONS}
    for (name, level), score in zip(_CASES, others, strict=True):
        corrupted[name][LEVELS[level]] = score
    return {"images": len(rows), "clean": clean, "corrupted": corrupted}


def _corrupt(read: list[int], pixels: list[np.ndarray], name: str, level: int) -> list[np.ndarray]:
    change, amounts = _CORRUPTIONS[name]
    return [
        change(each, amounts[level], stream(name, index)).round().clip(0, 255).astype(np.uint8)
        for index, each in zip(read, pixels, strict=True)
    ]
