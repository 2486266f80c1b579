"""What the source images' pixels say about augmentation and input size."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from afield.data.images.preprocess import resize

_SIDE, _CELLS = 32, 8
_NEIGHBOURS = 5
LEAST_IMAGES = 20


def orientation(images: Sequence[Image.Image], move: Callable[[np.ndarray], np.ndarray]) -> float:
    """The share of grey `images` that resemble the others better as they are than after `move`.

    It is a half where the data has no preferred orientation, and near 1 for digits and a mirror.
    Edges are compared, not a backbone's features, which pretraining made blind to mirroring.
    """
    pixels = np.stack([np.asarray(resize(image, _SIDE), np.float32) for image in images])
    upright = _edge_histograms(pixels)
    similarity = np.stack([upright, _edge_histograms(move(pixels))]) @ upright.T
    similarity[:, range(len(pixels)), range(len(pixels))] = -np.inf
    before, after = np.sort(similarity)[..., -_NEIGHBOURS:].mean(axis=-1)
    return float(np.where(np.isclose(before, after), 0.5, before > after).mean())


def mirror(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, :, ::-1]


def quarter_turn(pixels: np.ndarray) -> np.ndarray:
    return np.rot90(pixels, axes=(1, 2))


def detail_loss(images: Sequence[Image.Image], size: int) -> float:
    """The median share of a grey image's variance that is lost by shrinking it to `size`."""

    def loss(image: Image.Image) -> float:
        restored = resize(image, size).resize(image.size, Image.Resampling.BICUBIC)
        whole = np.asarray(image, np.float32)
        return float((whole - np.asarray(restored)).var() / (whole.var() or 1))

    return float(np.median([loss(image) for image in images]))


def _edge_histograms(pixels: np.ndarray) -> np.ndarray:
    """For each image a unit vector: the strength of edges in four directions, cell by cell."""
    down, across = np.gradient(pixels, axis=(1, 2))
    edges = np.abs([across, down, (across + down) / 2**0.5, (across - down) / 2**0.5])
    cell = _SIDE // _CELLS
    cells = edges.reshape(4, len(pixels), _CELLS, cell, _CELLS, cell).mean(axis=(3, 5))
    rows = np.sqrt(cells).swapaxes(0, 1).reshape(len(pixels), -1)
    rows -= rows.mean(axis=1, keepdims=True)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-9)
