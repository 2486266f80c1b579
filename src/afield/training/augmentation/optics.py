"""A camera's blur, sharpening and sensor noise, on images from 0 to 1. They work in place."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from afield.runtime.tensors import to_device
from afield.seeds import stream
from afield.training.augmentation.batched import apply_to, between, log_between, per_image

DRAWS = 6
_FULL_BLUR_SIZE = 112  # Smaller inputs have less detail to spare.
_NOISE_OFFSETS = 2**16


def degrade(images: Tensor, draws: np.ndarray) -> Tensor:
    """`draws` has a column for each image."""
    kind, amount, noisy, level, coloured, offset = draws
    size, blurred = images[0, 0].numel() ** 0.5, kind < 0.4
    blur = 0.45 * log_between(amount, 1, 4) * min(1, size / _FULL_BLUR_SIZE)
    sigma = np.where(blurred, blur, size / 100)
    weight = np.where(blurred, 1, -between(amount, 0.5, 2.5))
    images = apply_to(kind < 0.58, images, _towards_blurred, sigma, weight)
    starts = (offset * _NOISE_OFFSETS).astype(int)[:, None]
    starts = starts + (coloured < 0.5)[:, None] * np.arange(3) * _NOISE_OFFSETS
    return apply_to(noisy < 0.25, images, _add_noise, 0.06 * level, starts).clamp_(0, 1)


def gaussian_blur(images: Tensor, sigmas: np.ndarray) -> Tensor:
    """By two matrix products, since each image has a kernel of its own."""
    precision = per_image(-0.5 / sigmas**2, images)

    def matrix(length: int) -> Tensor:
        places = torch.arange(length, device=images.device, dtype=images.dtype)
        # The limit keeps weights from being denormal, which CPUs multiply slowly.
        return ((places - places[:, None]).square() * precision).clamp_(min=-25).softmax(dim=-1)

    down = matrix(images.shape[-2])
    across = down if images.shape[-2] == images.shape[-1] else matrix(images.shape[-1])
    return down @ images @ across.mT


def _towards_blurred(images: Tensor, sigmas: np.ndarray, weights: np.ndarray) -> Tensor:
    """A negative weight makes it an unsharp mask."""
    return images.lerp_(gaussian_blur(images, sigmas), per_image(weights, images))


def _add_noise(images: Tensor, levels: np.ndarray, starts: np.ndarray) -> Tensor:
    fields = _noise_fields(images[0, 0].numel(), images.device)
    noise = fields.index_select(0, to_device(starts.ravel(), images.device)).view_as(images)
    return images.addcmul_(noise, per_image(levels, images))


@lru_cache(maxsize=4)
def _noise_fields(length: int, device: torch.device) -> Tensor:
    """Overlapping windows on one stretch of noise, so that every device adds the same."""
    noise = stream("noise").standard_normal(3 * _NOISE_OFFSETS + length, np.float32)
    return to_device(noise, device).unfold(0, length, 1)
