"""Applying a change with a parameter for each image."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from afield.runtime.tensors import to_device


def between(draws: np.ndarray, low: float, high: float) -> np.ndarray:
    return low + (high - low) * draws


def log_between(draws: np.ndarray, low: float, high: float) -> np.ndarray:
    return low * (high / low) ** draws


def per_image(values: np.ndarray, images: Tensor) -> Tensor:
    """`values` on the images' device, with as many axes as they have."""
    shape = values.shape + (1,) * (images.ndim - values.ndim)
    return to_device(values.astype(np.float32).reshape(shape), images.device)


def apply_to(
    chosen: np.ndarray, images: Tensor, change: Callable[..., Tensor], *values: np.ndarray
) -> Tensor:
    """Replace the `chosen` images by `change(those images, *their values)`, in place."""
    if chosen.any():
        rows = to_device(np.flatnonzero(chosen), images.device)
        changed = change(images.index_select(0, rows), *(each[chosen] for each in values))
        images.index_copy_(0, rows, changed.expand(-1, *images.shape[1:]))
    return images
