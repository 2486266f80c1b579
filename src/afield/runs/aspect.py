"""The input size that keeps the shape of oblong source images."""

import math
from contextlib import suppress

import numpy as np

from afield.config.sizes import ImageSize, size_of
from afield.data.images.raster import stated_geometry
from afield.data.images.read import UnreadableImageError
from afield.data.loading.reader import CatalogueReader

# Photos, up to 16:9, lose little in a square, which is what backbones were trained on.
_OBLONG, _MOST_OTHERS = 2.0, 0.1
_SAMPLE, _LEAST_ROWS = 40, 2


def common_aspect(reader: CatalogueReader, indices: np.ndarray) -> float | None:
    """The median width over height, if nearly all the images are oblong the same way."""
    spread = np.linspace(0, len(indices) - 1, min(_SAMPLE, len(indices))).astype(int)
    aspects, others = [], 0
    for index in indices[spread].tolist():
        with suppress(UnreadableImageError):
            size, magnification = stated_geometry(reader.catalogue.source(index))
            if magnification is None and max(size) >= _OBLONG * min(size):
                aspects.append(reader.resized(index, 1)[1])  # Only decoding tells which way is up.
            elif (others := others + 1) > _MOST_OTHERS * len(spread):
                return None
    wide = sum(aspect > 1 for aspect in aspects)
    if not aspects or others + min(wide, len(aspects) - wide) > _MOST_OTHERS * len(spread):
        return None
    return float(np.quantile(aspects, 0.5, method="lower"))


def with_aspect(side: int, aspect: float, patch: int | None) -> ImageSize:
    """The size of about that aspect, in whole patches, with no more of them than the square."""
    step = patch or (32 if side >= 128 else 8)  # A CNN's last stride, where there is room for it.
    cells = (side // step) ** 2
    short = max(_LEAST_ROWS, round(math.sqrt(cells / max(aspect, 1 / aspect))))
    if (long := cells // short) <= short:
        return side
    return size_of(*(long * step, short * step)[:: 1 if aspect > 1 else -1])
