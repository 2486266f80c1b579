"""Camera augmentation: an image as another camera, distance, light or stain might have shown it."""

import math

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from afield.data.images.preprocess import resize

_BILINEAR = Image.Resampling.BILINEAR
_LEAST_ZOOM, _MOST_ZOOM = 1 / 3, 1.7
_ASPECT = 4 / 3
_MOST_TILT = 15
_CORNER = (math.sqrt(2) - 1) / 2  # The margin that a square needs to be rotated by any angle.


def camera_view(
    image: Image.Image, size: int, rng: np.random.Generator, *, mirrors: bool, turns: bool
) -> Image.Image:
    """A random view, size × size. `mirrors` and `turns` say whether those keep the label."""
    return _degrade(_recolour(_frame(image, size, rng, mirrors, turns), rng), rng)


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _frame(
    image: Image.Image, size: int, rng: np.random.Generator, mirrors: bool, turns: bool
) -> Image.Image:
    """Zoom in or out, stretch, shift and tilt. What lies beyond the image is filled at random."""
    zoom = _log_uniform(rng, *((_LEAST_ZOOM, 1) if rng.random() < 0.5 else (1, _MOST_ZOOM)))
    stretch = math.sqrt(_log_uniform(rng, 1 / _ASPECT, _ASPECT))
    width, height = (max(1, round(size * zoom * each)) for each in (stretch, 1 / stretch))
    angle = rng.uniform(-1, 1) * (45 if turns else _MOST_TILT) if rng.random() < 0.5 else 0
    margin = math.ceil(size * _CORNER) if angle else 0
    side = size + 2 * margin

    def offset(length: int) -> int:
        # A crop leans to the centre, where the subject usually is.
        share = rng.random() if length <= size else rng.triangular(0, 0.5, 1)
        return margin + round(share * (size - length))

    top, left = offset(height), offset(width)
    pads = [(max(at, 0), max(side - at - n, 0)) for at, n in ((top, height), (left, width))]
    tiling = "symmetric" if mirrors else "wrap"
    mode = [tiling, tiling, "edge", "constant"][rng.integers(4)]
    fill = {"constant_values": rng.integers(256)} if mode == "constant" else {}
    pixels = np.asarray(image.resize((width, height), _BILINEAR))
    pixels = np.pad(pixels, [*pads, (0, 0)], mode, **fill)  # type: ignore[call-overload]
    view = Image.fromarray(pixels[max(-top, 0) :, max(-left, 0) :][:side, :side])
    return view.rotate(angle, _BILINEAR).crop((margin, margin, margin + size, margin + size))


def _recolour(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Saturation, stain, white balance, gamma and contrast, each in half of the views."""
    saturation, stain, balance, gamma, contrast = rng.random(5) < 0.5
    if saturation:
        image = ImageEnhance.Color(image).enhance(_log_uniform(rng, 0.4, 1.6))
    values = np.asarray(image, np.float32) / 255
    if stain:  # Dyes mix linearly in optical density, and white stays white.
        mixing = np.eye(3) + rng.normal(0, 0.12, (3, 3))
        density = np.einsum("yxi,ij->yxj", -np.log(0.98 * values + 0.02), mixing)
        values = np.exp(-density.clip(min=0))
    if balance:
        values = values * np.exp(rng.uniform(-0.2, 0.2, 3))
    if gamma:
        values = values.clip(0, 1) ** _log_uniform(rng, 0.5, 2)
    if contrast:
        mean = values.mean()
        values = (values - mean) * _log_uniform(rng, 0.4, 1.5) + mean + rng.uniform(-0.15, 0.15)
    image = _to_image(255 * values)
    return image.convert("L").convert("RGB") if rng.random() < 0.1 else image


def _degrade(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Lost resolution or sharpening, and then sensor noise."""
    size = image.width
    if rng.random() < 0.4:
        coarse = resize(image, max(8, round(size * _log_uniform(rng, 0.25, 1))))
        image = coarse.resize(image.size, Image.Resampling.BICUBIC)
    elif rng.random() < 0.3:
        image = image.filter(ImageFilter.UnsharpMask(size / 100, int(rng.uniform(50, 250)), 0))
    if rng.random() < 0.25:
        noise = rng.standard_normal((size, size, rng.choice([1, 3])), np.float32)
        image = _to_image(np.asarray(image) + rng.uniform(0, 15) * noise)
    return image


def _to_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.clip(0, 255).round().astype(np.uint8))
