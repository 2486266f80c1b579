"""NumPy arrays and PyTorch tensors as images."""

from typing import Any

import numpy as np
from PIL import Image

from afield.data.images.channels import Channels, as_rgb, chosen_positions
from afield.data.images.intensity import Scaler, to_8_bits

# Bicubic resizing overshoots 0..1 a little; normalising by mean and deviation stays below 20.
_OVERSHOOT = 0.1
_NORMALISED_BELOW = 20


class NormalisedPixelsError(ValueError):
    """The values have been through a `Normalize` transform."""


def is_array(source: object) -> bool:
    """Whether `source` is an array or a tensor."""
    return hasattr(source, "shape") and hasattr(source, "__array__")


def image_from_array(source: Any, scaler: Scaler, channels: Channels = ()) -> Image.Image:
    """An image from height x width pixels, with channels first or last: up to four, or chosen."""
    is_tensor = hasattr(source, "detach")
    if is_tensor:
        source = source.detach().cpu()
        source = source.float() if source.is_floating_point() else source
    if np.ma.is_masked(source) and source.dtype != np.uint8:  # As rasterio gives no-data.
        source = source.astype(np.promote_types(source.dtype, np.float32)).filled(np.nan)
    pixels = np.asarray(source)
    most = max(4, min(pixels.shape[::2], default=0)) if channels else 4
    pixels = _channels_last(pixels, most, prefer_first=is_tensor)
    if channels:
        pixels = as_rgb(pixels) if pixels.shape[2] == 1 else pixels
        pixels = as_rgb(pixels[..., chosen_positions(pixels.shape[2], channels)])
    if pixels.dtype != np.uint8:
        colours = 1 if pixels.shape[2] < 3 else 3
        alpha = to_8_bits(pixels[..., colours:], 0, _white(pixels) or pixels.max() or 1)
        pixels = np.dstack([_colours_to_8_bits(pixels[..., :colours], scaler), alpha])
    return Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def _channels_last(pixels: np.ndarray, most: int, prefer_first: bool) -> np.ndarray:
    if pixels.dtype.kind not in "buif":
        raise ValueError(f"its values are of type {pixels.dtype}, not numbers")
    if pixels.dtype.kind == "b":
        pixels = pixels * np.uint8(255)
    if pixels.size and pixels.ndim == 2:
        return pixels[..., None]
    if pixels.size and pixels.ndim == 3:
        first, last = pixels.shape[0] <= most, pixels.shape[2] <= most
        if first and (prefer_first or not last):
            return pixels.transpose(1, 2, 0)
        if last:
            return pixels
    raise ValueError(
        f"its shape is {pixels.shape}, and one image is height x width, "
        "with up to 4 channels first or last; data.channels chooses among more"
    )


def _white(pixels: np.ndarray) -> int | None:
    """The value of white, if the array holds ordinary 8-bit pixels in a wider type."""
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind == "f" and low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return 1
    is_16_bit = pixels.dtype.kind != "f" and pixels.dtype.itemsize == 2
    return 255 if low >= 0 and high <= 255 and not is_16_bit else None


def _colours_to_8_bits(pixels: np.ndarray, scaler: Scaler) -> np.ndarray:
    if scaler.rule not in ("auto", "full"):
        return scaler(pixels)
    white = _white(pixels)
    if scaler.is_survey and white != 1 and pixels.dtype.kind == "f" and pixels.shape[2] == 1:
        return scaler(pixels)  # Degrees or metres can pass for 8-bit values.
    if white != 1 and pixels.dtype.kind == "f" and np.abs(pixels).max() < _NORMALISED_BELOW:
        is_dark_8_bit = white == 255 and np.array_equal(pixels, np.rint(pixels))
        if not is_dark_8_bit:
            raise NormalisedPixelsError(
                f"its values run from {pixels.min():.2f} to {pixels.max():.2f}, so it seems to be "
                "normalised already; leave out the Normalize transform, since afield applies "
                "the backbone's own, or give the range as data.intensity=LOW:HIGH"
            )
    return to_8_bits(pixels, 0, white) if white else scaler(pixels)
