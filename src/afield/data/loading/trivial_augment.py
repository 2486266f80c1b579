"""TrivialAugment (Müller and Hutter, 2021): one change at random, of a strength at random.

These are its wide ranges. torchvision's own class draws from torch's global generator, which
threads would share.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

_GREY = (128, 128, 128)
_BILINEAR = Image.Resampling.BILINEAR


def _warp(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, _BILINEAR, fillcolor=_GREY)


# Each takes a strength from −1 to 1.
CHANGES: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "none": lambda image, _: image,
    "shear across": lambda image, s: _warp(image, 1, 0.99 * s, 0, 0, 1, 0),
    "shear down": lambda image, s: _warp(image, 1, 0, 0, 0.99 * s, 1, 0),
    "shift across": lambda image, s: _warp(image, 1, 0, round(s * image.width / 7), 0, 1, 0),
    "shift down": lambda image, s: _warp(image, 1, 0, 0, 0, 1, round(s * image.height / 7)),
    "rotate": lambda image, s: image.rotate(135 * s, _BILINEAR, fillcolor=_GREY),
    "brightness": lambda image, s: ImageEnhance.Brightness(image).enhance(1 + 0.99 * s),
    "saturation": lambda image, s: ImageEnhance.Color(image).enhance(1 + 0.99 * s),
    "contrast": lambda image, s: ImageEnhance.Contrast(image).enhance(1 + 0.99 * s),
    "sharpness": lambda image, s: ImageEnhance.Sharpness(image).enhance(1 + 0.99 * s),
    "posterize": lambda image, s: ImageOps.posterize(image, 8 - round(6 * abs(s))),
    "solarize": lambda image, s: ImageOps.solarize(image, round(255 * (1 - abs(s)))),
    "stretch contrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
}


def trivial_augment(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    change = list(CHANGES.values())[rng.integers(len(CHANGES))]
    return change(image, rng.uniform(-1, 1))
