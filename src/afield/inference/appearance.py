"""What a site's images look like: brightness, colour, sharpness and size."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from afield.data.images.preprocess import Preprocessing, resize
from afield.data.images.read import UnreadableImageError
from afield.data.loading.threads import default_threads, map_batches, or_error

IMAGES_MEASURED = 48
_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
_SIDE = 128
# Each trait's words for less and more, and the least difference of medians that is worth a word.
_TRAITS = {
    "brightness": ("darker", "brighter", 4),
    "contrast": ("lower in contrast", "higher in contrast", 2),
    "saturation": ("less colourful", "more colourful", 3),
    "warmth": ("bluer", "redder", 3),
    "tint": ("more magenta", "greener", 2),
    "sharpness": ("softer", "sharper or noisier", 2),
    "size": ("smaller", "larger", 8),
    "aspect ratio": ("taller", "wider", 0.1),
}

Appearance = dict[str, list[float]]


def measure_appearance(
    sources: Sequence[Any], preprocessing: Preprocessing, *, threads: bool = True
) -> Appearance | None:
    """The 10, 25, 50, 75 and 90% quantiles of each trait, over those images that can be read."""
    measure = or_error(lambda source: _traits(source, preprocessing))
    ((_, results),) = map_batches(measure, [sources], default_threads() if threads else 0)
    if not (rows := [row for row in results if not isinstance(row, UnreadableImageError)]):
        return None
    return dict(
        zip(_TRAITS, np.quantile(rows, _QUANTILES, axis=0).T.round(2).tolist(), strict=True)
    )


def differences(sources: Mapping[str, Any], site: Mapping[str, Any]) -> dict[str, str]:
    """A word for each trait in which the middle halves of the two do not overlap."""
    found = {}
    for trait, (less, more, least) in _TRAITS.items():
        if trait in sources and trait in site:
            (_, low, middle, high, _), (_, own_low, own, own_high, _) = sources[trait], site[trait]
            if (own_low > high or own_high < low) and abs(own - middle) >= least:
                found[trait] = more if own > middle else less
    return found


def _traits(source: Any, preprocessing: Preprocessing) -> list[float]:
    """In the order of `_TRAITS`. Tones are in percent of full scale, and the size in pixels."""
    image = preprocessing.read(source)
    side = min(image.size)
    if isinstance(source, str | os.PathLike):  # A large JPEG was decoded at a reduced size.
        with suppress(Exception), Image.open(source, formats=["JPEG"]) as header:
            side = min(header.size)
    colours = np.asarray(resize(image, _SIDE)) / 2.55
    (red, green, blue), grey = colours.mean(axis=(0, 1)), colours @ [0.299, 0.587, 0.114]
    curvature = sum(np.abs(np.diff(grey, 2, axis)).mean() for axis in (0, 1))
    return [
        grey.mean(),
        grey.std(),
        np.ptp(colours, axis=2).mean(),
        red - blue,
        green - (red + blue) / 2,
        100 * curvature / max(grey.std(), 1),
        side,
        image.width / image.height,
    ]
