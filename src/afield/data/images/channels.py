"""Choosing which of an image's channels become red, green and blue."""

from collections.abc import Sequence

import numpy as np

from afield.errors import AfieldError

Channels = tuple[int, ...]

# A band of measurements is seldom saturated, and seldom zero over most of the picture.
_LEAST_OPAQUE, _LEAST_CLEAR = 0.02, 0.5


def parse_channels(channels: Sequence[int]) -> Channels:
    """One to three channel numbers, counted from 1; or none, for the image's own colours."""
    is_list = isinstance(channels, list | tuple) and len(channels) <= 3
    if not is_list or not all(isinstance(n, int | np.integer) and n >= 1 for n in channels):
        raise AfieldError(
            "Setting data.channels takes one, two or three channel numbers that count from 1, "
            f"such as 4,1,2; not {channels!r}."
        )
    return tuple(map(int, channels))


def chosen_positions(count: int, channels: Channels) -> list[int]:
    """The positions, from 0, of the channels to use out of `count`. By default the first three."""
    if channels and max(channels) > count:
        raise ValueError(f"data.channels names channel {max(channels)}, and it has only {count}")
    return [number - 1 for number in channels] or list(range(min(count, 3)))


def as_rgb(bands: np.ndarray) -> np.ndarray:
    """Three channels from height × width × 1, 2 or 3: one is grey, and two are red and green."""
    if bands.shape[2] == 2:
        return np.dstack([bands, np.zeros_like(bands[..., 0])])
    return np.ascontiguousarray(np.broadcast_to(bands, (*bands.shape[:2], 3)))


def is_transparency(alpha: np.ndarray) -> bool:
    """Whether a TIFF's 8-bit alpha plane is one. Many writers tag any fourth band as alpha."""
    if alpha.min() == alpha.max():
        return True
    return (alpha == 255).mean() >= _LEAST_OPAQUE or (alpha == 0).mean() >= _LEAST_CLEAR
