"""One pass over the images for the deep checks: features, thumbnails and simple statistics."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from afield.data.catalogue import Catalogue
from afield.data.images.decode import stated_size
from afield.data.images.preprocess import resize
from afield.data.images.read import open_binary
from afield.data.loading.threads import chunks, default_threads, map_batches
from afield.data.similarity.alignment import SIDE
from afield.data.similarity.fingerprints import thumbnail
from afield.data.stores import FileStore
from afield.inference.predictor import Predictor
from afield.progress import Progress

# Which columns of the statistics each cue has.
CUES = {"size": slice(0, 3), "brightness": slice(3, 4), "border": slice(4, 8)}
_BORDER = 0.04


@dataclass(frozen=True, eq=False)
class Measurements:
    """A row for each image of a catalogue."""

    features: np.ndarray
    thumbnails: np.ndarray
    statistics: np.ndarray


def measure(catalogue: Catalogue, model: Predictor, progress: Progress) -> Measurements:
    """Decode each image once. The features go through the feature cache."""
    count, how = len(catalogue), model.preprocessing
    found = Measurements(
        np.zeros((count, model.num_features), np.float32),
        np.zeros((count, SIDE, SIDE), np.uint8),
        np.zeros((count, 8), np.float32),
    )

    def read(index: int) -> np.ndarray:
        source = catalogue.source(index)
        image = how.read(source, catalogue.name(index))
        pixels = np.asarray(resize(image, how.size))
        found.thumbnails[index] = thumbnail(image)
        found.statistics[index] = _statistics(pixels, *_full_size(source, image))
        return pixels

    threads = default_threads() if isinstance(catalogue.store, FileStore) else 0
    batches = map_batches(read, chunks(range(count), model.scoring_order(0)[1]), threads)
    with progress.task("Computing features", count) as advance:
        for indices, _, features in model.extract(batches, cached=True):
            found.features[indices] = features
            advance(len(indices))
    return found


def _full_size(source: Any, image: Image.Image) -> tuple[int, int]:
    """A large JPEG is decoded at a reduced size, so its header is asked."""
    if isinstance(source, str | bytes | os.PathLike):
        with suppress(Exception), open_binary(source) as file:
            return stated_size(file)
    return image.size


def _statistics(pixels: np.ndarray, width: int, height: int) -> list[float]:
    edge = max(round(_BORDER * len(pixels)), 1)
    is_border = np.ones(pixels.shape[:2], bool)
    is_border[edge:-edge, edge:-edge] = False
    border = pixels[is_border]
    return [width, height, width / height, pixels.mean(), *border.mean(0), border.mean(1).std()]
