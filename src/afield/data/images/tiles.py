"""Cutting an image into overlapping tiles, one at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from afield.data.images.raster import Raster, stated_geometry
from afield.data.images.read import name_of, unreadable_as_error
from afield.data.images.segments import Box

__all__ = ["MAX_TILES", "Box", "Tile", "Tiling", "count_tiles", "iter_tiles", "tile_boxes"]

MAX_TILES = 200_000
# Scanners of one nominal magnification differ by this much, which is not worth resampling for.
_SAME_SCALE = 0.02
_FLAT = 2  # Grey levels that rounding and JPEG leave in padding.
_COLOUR_STEP = 8
_GLASS_AT_LEAST, _GLASS_VARIES_BY = 200, 20
_MOST_DUST = 24  # Pixels; far fewer than a cell has at 20×.


@dataclass(frozen=True)
class Tiling:
    """How images are cut.

    Attributes:
        size: A tile's side, in the image's own pixels, or in a slide's at `magnification`.
        overlap: The least fraction of a tile that the next one shares.
        magnification: At which slides are read; 20 is 0.5 µm per pixel. None is each slide's own.
        skip_empty: Whether to leave out tiles of one colour, and a slide's bare glass.
    """

    size: int
    overlap: float = 0.25
    magnification: float | None = None
    skip_empty: bool = True

    def scale(self, magnification: float | None) -> float:
        """How many pixels of an image of that magnification make one of a tile."""
        scale = magnification / self.magnification if magnification and self.magnification else 1
        return 1 if abs(scale - 1) <= _SAME_SCALE else scale


class Tile(NamedTuple):
    """A tile's place in `tile_boxes`, its box in the image's own pixels, and its pixels."""

    index: int  # type: ignore[assignment]
    box: Box
    image: Image.Image


def tile_boxes(
    size: tuple[int, int], tiling: Tiling, magnification: float | None = None
) -> list[Box]:
    """Evenly spaced boxes that cover an image, row by row. None reaches beyond it."""
    side = max(1, round(tiling.size * tiling.scale(magnification)))
    width, height = (min(side, length) for length in size)
    stride = max(1, side * (1 - tiling.overlap))
    across, down = (1 + math.ceil(max(0, length - side) / stride) for length in size)
    if across * down > MAX_TILES:
        raise ValueError(
            f"its {size[0]} x {size[1]} pixels make {across * down:,} tiles, over the limit of "
            f"{MAX_TILES:,}; use larger tiles" + (" or less magnification" if magnification else "")
        )
    xs = np.linspace(0, size[0] - width, across).round().astype(int).tolist()
    ys = np.linspace(0, size[1] - height, down).round().astype(int).tolist()
    return [Box(x, y, x + width, y + height) for y in ys for x in xs]


def count_tiles(source: Any, tiling: Tiling, name: str | None = None) -> int:
    """The tiles of an image, empty ones included, from a file's header alone."""
    size, magnification = stated_geometry(source)
    with unreadable_as_error(name or name_of(source)):
        return len(tile_boxes(size, tiling, magnification))


def iter_tiles(raster: Raster, tiling: Tiling) -> Iterator[Tile]:
    """The tiles, row by row.

    Of the empty ones, the first of each colour is kept: a hole that fills a tile is flat too.
    """
    with unreadable_as_error(raster.name):
        boxes = tile_boxes(raster.size, tiling, raster.magnification)
    scale, is_slide = tiling.scale(raster.magnification), raster.magnification is not None
    width, height = (min(tiling.size, max(1, round(side / scale))) for side in boxes[0].size)
    if scale != 1 and boxes[0].size[0] == boxes[0].size[1] < min(raster.size):
        width = height = tiling.size  # Whatever the rounding of the box.
    colours = set()
    for index, box in enumerate(boxes):
        image = raster.read(box, (width, height))
        if tiling.skip_empty and is_empty(image, is_slide):
            colour = tuple(value // _COLOUR_STEP for value in image.reduce(image.size).tobytes())
            if colour in colours:
                continue
            colours.add(colour)
        yield Tile(index, box, image)


def is_empty(tile: Image.Image, is_slide: bool = False) -> bool:
    """Whether an RGB tile has one colour, or is a slide's bare glass.

    The extremes decide, not the variance: one dark pixel in a blank tile may be the defect.
    """
    counts = np.reshape(tile.histogram(), (3, 256))
    if all(np.ptp(np.flatnonzero(band)) <= _FLAT for band in counts):
        return True
    if not is_slide:
        return False
    total = tile.width * tile.height
    medians = (counts.cumsum(1) < total / 2).sum(1)
    if medians.min() < _GLASS_AT_LEAST or np.ptp(medians) > _GLASS_VARIES_BY:
        return False
    unlike = np.abs(np.arange(256) - medians[:, None]) > _GLASS_VARIES_BY
    return bool((counts * unlike).sum(1).max() <= _MOST_DUST)
