"""Bringing 12-bit, 16-bit, 32-bit and floating-point pixels to 8 bits."""

import math

import numpy as np

from afield.errors import AfieldError

DEFAULT_INTENSITY = "auto"
Window = tuple[float, float]

_RULES = ("auto", "full", "stretch")
# Ignoring a thousandth of the pixels at each end keeps a hot pixel from setting the scale.
_PERCENTILES = (0.1, 99.9)
_MAX_SAMPLE = 2**20


def parse_intensity(intensity: str) -> str | Window:
    """The name of a rule, or the values that become black and white."""
    text = str(intensity).strip().lower()
    if text in _RULES:
        return text
    try:
        low, high = (float(number) for number in text.split(":"))
    except ValueError:
        low = high = math.nan
    if not (math.isfinite(high - low) and low < high):
        raise AfieldError(
            "Setting data.intensity must be auto, full, stretch, or the values that become "
            f"black and white, such as 0:4095; not {intensity!r}."
        )
    return low, high


def to_8_bits(pixels: np.ndarray, intensity: str) -> np.ndarray:
    """Map pixels to 0..255 by the rule `intensity`. All channels share one scale."""
    rule = parse_intensity(intensity)
    low, high = _window(pixels, rule) if isinstance(rule, str) else rule
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = pixels.astype(np.promote_types(pixels.dtype, np.float32))
        scaled -= low
        scaled *= 255 / (high - low)
    np.nan_to_num(scaled, copy=False)
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def _window(pixels: np.ndarray, rule: str) -> Window:
    is_float = pixels.dtype.kind == "f"
    white = 1.0 if is_float else 65535.0
    values = pixels[np.isfinite(pixels)] if is_float else pixels.ravel()
    if rule == "full" or not values.size:
        return 0.0, white
    # An odd stride that is no multiple of 3 visits every channel.
    sample = values[:: 6 * (values.size // _MAX_SAMPLE // 6) + 1].astype(np.float64)
    low, high = np.percentile(sample, _PERCENTILES, method="nearest").tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    fills_range = low >= 0 and white / 4 <= high <= white and high - low >= white / 16
    if low == high or (rule == "auto" and fills_range):
        return 0.0, white
    return low, high
