"""Bringing 12-bit, 16-bit, 32-bit and floating-point pixels to 8 bits."""

import math
from typing import NamedTuple

import numpy as np

from afield.errors import AfieldError

DEFAULT_INTENSITY = "auto"
Window = tuple[float, float]

# Values this many times above or below those of training come from another bit depth or gain.
OTHER_SCALE, _NEAR = 3, 1.5
_RULES = ("auto", "full", "stretch")
_MEASURED = "measured "
# Ignoring a thousandth of the pixels at each end keeps a hot pixel from setting the scale.
_PERCENTILES = (0.1, 99.9)
_MAX_SAMPLE = 2**20
# An image is reported if this fraction of it lies a tenth of the range or more beyond its ends.
_MOSTLY_OUTSIDE, _MARGIN = 0.25, 0.1


class Levels(NamedTuple):
    """The values that stretching one image makes black and white, and its highest value."""

    low: float
    high: float
    peak: float


class MeasuredRange(NamedTuple):
    """The black and white that training images share, and the `high` of the dimmest of them."""

    low: float
    high: float
    dimmest: float


def measured_intensity(ranges: list[MeasuredRange]) -> str:
    """The rule as a model stores it: a range for each scale that its sources were recorded at."""
    return _MEASURED + ",".join(":".join(f"{x:.9g}" for x in each) for each in ranges)


def parse_intensity(intensity: str) -> str | Window | list[MeasuredRange]:
    """The name of a rule, the values that become black and white, or measured ranges."""
    text = str(intensity).strip().lower()
    if text in _RULES:
        return text
    try:
        parts = [list(map(float, x.split(":"))) for x in text.removeprefix(_MEASURED).split(",")]
        if all(math.isfinite(sum(each)) and each[0] < each[1] for each in parts):
            if text.startswith(_MEASURED):
                return [MeasuredRange(*each) for each in parts]
            [(low, high)] = parts
            return low, high
    except (ValueError, TypeError, IndexError):
        pass
    raise AfieldError(
        "Setting data.intensity must be auto, full, stretch, or the values that become "
        f"black and white, such as 0:4095; not {intensity!r}."
    )


def to_8_bits(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low`..`high` to 0..255. NaN becomes 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = pixels.astype(np.promote_types(pixels.dtype, np.float32))
        scaled -= low
        scaled *= 255 / (high - low)
    np.nan_to_num(scaled, copy=False)
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def full_range(pixels: np.ndarray) -> Window:
    return 0.0, 1.0 if pixels.dtype.kind == "f" else 65535.0


class Scaler:
    """Applies `data.intensity` to one image, and keeps what it found.

    Attributes:
        is_survey: Only `levels` is wanted.
        ranges: The rule's measured ranges, if it has any.
        levels: Those of the image, if a rule for high bit depths has looked at it.
        warning: How the image departs from the measured range, to follow its name.
        window: The values that became black and white.
    """

    def __init__(self, intensity: str, *, is_survey: bool = False) -> None:
        self.rule, self.is_survey = parse_intensity(intensity), is_survey
        self.ranges = self.rule if isinstance(self.rule, list) else []
        self.levels: Levels | None = None
        self.warning: str | None = None
        self.window: Window | None = None

    def __call__(
        self,
        pixels: np.ndarray,
        missing: np.ndarray | None = None,
        *,
        full: Window | None = None,
        calibrated: bool | None = None,
    ) -> np.ndarray:
        """The pixels in 8 bits. All channels share one scale.

        Args:
            missing: Where there is no data. Those pixels do not set the scale, and become black.
            full: The range that the file can hold, if its type does not tell.
            calibrated: The values have a physical unit, so no gain. Floats are assumed to.
        """
        rule, full = self.rule, full or full_range(pixels)
        if isinstance(rule, tuple):
            window = rule
        elif rule == "full" or (measured := _measure(pixels, missing)) is None:
            window = full
        else:
            self.levels, sample = measured
            if isinstance(rule, list):
                calibrated = pixels.dtype.kind == "f" if calibrated is None else calibrated
                window, self.warning = _shared_window(rule, self.levels, sample, calibrated)
            else:
                window = _own_window(self.levels, full, rule)
        self.window = float(window[0]), float(window[1])
        result = to_8_bits(pixels, *window)
        if missing is not None:
            result[missing] = 0
        return result


def _measure(pixels: np.ndarray, missing: np.ndarray | None) -> tuple[Levels, np.ndarray] | None:
    """An image's levels, and a sample of its values. None if it has no data."""
    values = pixels.ravel() if missing is None else pixels[~missing].ravel()
    if pixels.dtype.kind == "f":
        values = values[np.isfinite(values)]
    if not values.size:
        return None
    # An odd stride that is no multiple of 3 visits every channel.
    sample = values[:: 6 * (values.size // _MAX_SAMPLE // 6) + 1].astype(np.float64)
    low, high = np.percentile(sample, _PERCENTILES, method="nearest").tolist()
    peak = float(values.max())
    if low == high:
        low, high = float(values.min()), peak
    return Levels(low, high, peak), sample


def _own_window(levels: Levels, full: Window, rule: str) -> Window:
    (low, high, _), (black, white) = levels, full
    fills_range = low >= black and white / 4 <= high <= white and high - low >= white / 16
    return full if low == high or (rule == "auto" and fills_range) else (low, high)


def _shared_window(
    ranges: list[MeasuredRange], levels: Levels, sample: np.ndarray, calibrated: bool
) -> tuple[Window, str | None]:
    low, high, dimmest = min(
        ranges, key=lambda r: max(r.dimmest - levels.high, levels.high - r.high)
    )
    found = (
        f"has values from {levels.low:.6g} to {levels.high:.6g}, "
        f"and the training images had {low:.6g} to {high:.6g}."
    )
    fix = (
        "If it was recorded at another bit depth or gain, or in other units, give the values of "
        "black and white with data.intensity=LOW:HIGH."
    )
    is_positive = min(dimmest, levels.high) > 0
    is_off_scale = is_positive and not dimmest / OTHER_SCALE <= levels.high <= high * OTHER_SCALE
    if is_off_scale and not calibrated:
        # From 12 bits to 16 or back if that fits, or else the least change that brings it near.
        gain = 16.0 if levels.high > high else 1 / 16
        if not dimmest / _NEAR <= levels.high / gain <= high * _NEAR:
            if levels.high > high:
                gain = 2.0 ** math.ceil(math.log2(levels.high / (high * _NEAR)))
            else:
                gain = 2.0 ** math.floor(math.log2(levels.high / (dimmest / _NEAR)))
        change = f"divided by {gain:g}" if gain > 1 else f"multiplied by {1 / gain:g}"
        return (low * gain, high * gain), f"{found} Its values are {change}, as a guess. {fix}"
    margin = _MARGIN * (high - low)
    black, white = np.mean(sample < low - margin), np.mean(sample > high + margin)
    if is_off_scale or black + white > _MOSTLY_OUTSIDE:
        shade = "white" if white > black or levels.high > high * OTHER_SCALE else "black"
        return (low, high), f"{found} Much of it turns {shade}. {fix}"
    return (low, high), None
