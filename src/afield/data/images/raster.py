"""`open_raster`: any image, however large, as something to read regions of."""

import math
import os
import statistics
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from PIL import Image

from afield.data.images.arrays import is_array
from afield.data.images.channels import Channels
from afield.data.images.decode import slide_in, stated_size
from afield.data.images.intensity import DEFAULT_INTENSITY, Scaler
from afield.data.images.overview import overview
from afield.data.images.read import (
    UnreadableImageError,
    load_image,
    name_of,
    open_binary,
    unreadable_as_error,
)
from afield.data.images.segments import Box
from afield.data.images.slides import LARGE_PIXELS, Slide


class Raster:
    """An open image. A slide or large TIFF stays on disk, and any other is decoded whole.

    Attributes:
        size: The upright image's width and height.
        magnification: That of a slide's finest level: 20 is 0.5 µm per pixel. Else None.
        truncated: Whether it is a JPEG whose end is missing.
    """

    def __init__(self, pixels: Slide | Image.Image, name: str, truncated: bool = False) -> None:
        self._pixels, self.name, self.truncated = pixels, name, truncated
        self.size: tuple[int, int] = pixels.size
        self.magnification = pixels.magnification if isinstance(pixels, Slide) else None

    def read(self, box: Box, size: tuple[int, int] | None = None) -> Image.Image:
        """A region in 8-bit RGB, resized to `size` if that is given."""
        if isinstance(self._pixels, Slide):
            with unreadable_as_error(self.name):
                return self._pixels.read(box, size)
        if size is None or size == box.size:
            return self._pixels.crop(box)
        return self._pixels.resize(size, Image.Resampling.BILINEAR, box, reducing_gap=2)

    def overview(self, longest: int) -> Image.Image:
        """The whole image, with no side longer than `longest`."""
        whole = Box(0, 0, *self.size)
        size = whole.fitted(min(longest, max(self.size)))
        if not isinstance(self._pixels, Slide):
            return self.read(whole, size)
        with unreadable_as_error(self.name):
            return overview(self._pixels, min(size)).resize(size, Image.Resampling.BILINEAR)

    def is_quick(self, box: Box, size: tuple[int, int]) -> bool:
        """Whether `read` would take no longer than it does to decode a large photo."""
        if not isinstance(self._pixels, Slide):
            return True
        fraction = math.prod(box.size) / math.prod(self.size)
        return fraction * self._pixels.pixels_read(box.size[0] / size[0]) <= LARGE_PIXELS


@contextmanager
def open_raster(
    source: Any,
    *,
    intensity: str = DEFAULT_INTENSITY,
    channels: Channels = (),
    name: str | None = None,
) -> Iterator[Raster]:
    """Open anything that `read_image` takes. Raises `UnreadableImageError`, as reading it may."""
    name = name or name_of(source)
    with ExitStack() as stack:
        slide = None
        if _is_encoded(source):
            with unreadable_as_error(name):
                file = stack.enter_context(open_binary(source))
                slide = slide_in(file, Scaler(intensity), channels)
            if not isinstance(source, str | os.PathLike | bytes):  # A stream is read only once.
                file.seek(0)
                source = b"" if slide else file.read()
        if slide:
            stack.callback(slide.close)
            yield Raster(slide, name)
        else:
            image, truncated = load_image(source, name, intensity, None, channels)
            yield Raster(image, name, truncated)


def stated_geometry(source: Any) -> tuple[tuple[int, int], float | None]:
    """An image's size before any EXIF rotation, and its magnification. No file is decoded."""
    if isinstance(source, Image.Image):
        return source.size, None
    if is_array(source):
        return load_image(source, name_of(source), "full", None)[0].size, None
    with unreadable_as_error(name_of(source)), open_binary(source) as file:
        slide = slide_in(file, Scaler(DEFAULT_INTENSITY))
        return (slide.size, slide.magnification) if slide else (stated_size(file), None)


def common_magnification(sources: Iterable[Any]) -> float | None:
    """The median magnification of the slides among `sources`. None if there are none."""
    found = []
    for source in filter(_is_encoded, sources):
        with suppress(UnreadableImageError):
            found.append(stated_geometry(source)[1])
    stated = [each for each in found if each]
    return round(statistics.median_low(stated), 3) if stated else None


def _is_encoded(source: Any) -> bool:
    return not (isinstance(source, Image.Image) or is_array(source))
