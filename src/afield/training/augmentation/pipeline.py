"""The augmentation pipeline.

Every random parameter comes from one array of uniform draws, a row for each image. The host turns
them into parameters with NumPy and only sends, so it never waits for the device.
"""

import numpy as np
from torch import Tensor

from afield.config.sizes import ImageSize, scaled
from afield.training.augmentation import colour, geometry, optics
from afield.training.augmentation.settings import AugmentSettings

_ENDS = np.cumsum([geometry.DRAWS, colour.DRAWS, optics.DRAWS])
_MOST_MARGIN = 2


def draw(rng: np.random.Generator, images: int) -> np.ndarray:
    """The draws for a batch. Any of its rows give those images what the whole batch would."""
    draws = rng.random((images, _ENDS[-1]))
    order = slice(_ENDS[0], _ENDS[0] + colour.ORDER_DRAWS)
    draws[:, order] = draws[0, order]
    return draws


def stored_size(size: ImageSize, settings: AugmentSettings) -> ImageSize:
    """The size that images are resized to beforehand, so that crops need not be enlarged."""
    return scaled(size, min(1 / settings.min_area, _MOST_MARGIN))


def augment(
    pixels: Tensor,
    aspects: np.ndarray,
    draws: np.ndarray,
    size: ImageSize,
    settings: AugmentSettings,
) -> Tensor:
    """From bytes with channels last to batch × 3 × height × width in 0 to 1.

    `aspects` has each image's width over its height before it was resized.
    """
    of_geometry, of_colour, of_optics = np.split(draws.T, _ENDS[:-1])
    images = geometry.reframe(pixels, aspects, of_geometry, size, settings)
    if not settings.camera:
        return colour.jitter(images, of_colour, settings)
    return optics.degrade(colour.relight(images, of_colour, settings), of_optics)
