"""Whole slides and large rasters: TIFFs that are read a region at a time."""

import math
import operator
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from afield.data.images.channels import Channels
from afield.data.images.intensity import Scaler
from afield.data.images.segments import MAX_SEGMENT_BYTES, Box, PageReader, segment_bytes
from afield.data.images.tiff import Stack, alpha_of, channel_pages, to_image
from afield.errors import missing_extra

LARGE_PIXELS = 50_000_000
MAX_SLIDE_PIXELS = 10**11
_BLOCK_BYTES, _BLOCK_ROWS = 2**24, 256
_SAMPLES_A_SIDE, _SAMPLE_SIDE = 6, 192
_COARSEST_MICROSCOPE = 10  # Micrometres per pixel. A flatbed scanner stops short of it.
_MICROMETRES = {2: 25_400, 3: 10_000, 4: 1000, 5: 1}  # In each of TIFF's resolution units.
_OME_MICROMETRES = {"µm": 1, "nm": 1e-3, "mm": 1e3}
_GREY_OR_RGB, _YCBCR = (0, 1, 2), 6
_JPEG = (7, 33007, 34892)
# tifffile decodes these by itself: none, Deflate under two numbers, PackBits and LZMA.
_BUILT_IN = (1, 8, 32946, 32773, 34925)


class Slide:
    """An open slide or raster. It is for one thread.

    Attributes:
        size: The width and height of the finest level.
        magnification: 10 divided by the micrometres per pixel, if a microscope has stated them.
    """

    def __init__(self, tiff: Any, file: BinaryIO, scaler: Scaler, channels: Channels) -> None:
        self.file, self._scaler, self._channels = file, scaler, channels
        self._levels = tiff.series[0].levels
        self._tiff, self._readers = tiff, dict[int, list[PageReader]]()
        first = tiff.series[0].keyframe
        self.size: tuple[int, int] = first.imagewidth, first.imagelength
        self.magnification = _magnification(tiff)
        self.stack = Stack([page.keyframe for page in self._pages(0)], 0)
        self._is_deep = first.dtype != np.uint8

    def close(self) -> None:
        for readers in self._readers.values():
            for reader in readers:
                reader.close()

    @property
    def is_pyramid(self) -> bool:
        return len(self._levels) > 1

    @property
    def reading(self) -> tuple[Any, ...]:
        """All besides the file that decides its pixels in RGB."""
        return self._conversion[0].rule if self._is_deep else None, self._channels

    @property
    def is_complete(self) -> bool:
        """Whether the file is as long as its tables of tiles say."""
        pages = (page for level in range(len(self._levels)) for page in self._pages(level))
        ends = (max(map(operator.add, page.dataoffsets, page.databytecounts)) for page in pages)
        return max(ends) <= self._tiff.filehandle.size

    def pixels_read(self, shrink: float) -> int:
        """Those of the level that an overview is made from, which is `shrink` times smaller."""
        page = self._levels[self._level_for(shrink)].keyframe
        return page.imagewidth * page.imagelength

    def read(self, box: Box, size: tuple[int, int] | None = None) -> Image.Image:
        """A region in 8-bit RGB, resized to `size`, from the coarsest level that is fine enough."""
        size = size or box.size
        wanted = min(box.size[0] / size[0], box.size[1] / size[1])
        level = self._level_for(wanted)
        page = self._levels[level].keyframe
        limits = (page.imagewidth, page.imagelength) * 2
        exact = [x * n / full for x, n, full in zip(box, limits, self.size * 2, strict=True)]
        outer = Box(*map(math.floor, exact[:2]), *map(math.ceil, exact[2:]))
        factor = max(1, int(wanted * page.imagewidth / self.size[0]))
        image = self._reduced(level, outer, factor)
        left, top, right, bottom = (
            (x - start) / factor for x, start in zip(exact, outer[:2] * 2, strict=True)
        )
        return image.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom))

    @cached_property
    def sample(self) -> np.ndarray:
        """Patches from all over the finest level, one above the other, in the file's own type."""
        sides = [min(_SAMPLE_SIDE, side) for side in self.size]
        xs, ys = (
            np.unique(np.linspace(0, whole - side, _SAMPLES_A_SIDE + 2)[1:-1].astype(int)).tolist()
            for whole, side in zip(self.size, sides, strict=True)
        )
        boxes = (Box(x, y, x + sides[0], y + sides[1]) for y in ys for x in xs)
        return np.concatenate([self._bands(0, box) for box in boxes])

    def _level_for(self, shrink: float) -> int:
        # A level's sides are rounded, so one that is meant to be a quarter is not exactly that.
        widths = [level.keyframe.imagewidth for level in self._levels]
        fine = [n for n, width in enumerate(widths) if self.size[0] / width <= 1.02 * shrink]
        return min(fine, key=widths.__getitem__, default=0)

    def _pages(self, level: int) -> list[Any]:
        return channel_pages(self._tiff, (), level)

    def _bands(self, level: int, box: Box) -> np.ndarray:
        if level not in self._readers:
            first, pages = self.stack.pages[0], self._pages(level)
            is_glass = self.magnification and first.dtype == np.uint8 and first.samplesperpixel > 2
            fill = 255 if is_glass else first.nodata
            self._readers[level] = [PageReader(x, self.file, fill, len(pages)) for x in pages]
        bands = [reader.read(box) for reader in self._readers[level]]
        joined = bands[0] if len(bands) == 1 else np.dstack(bands)
        return joined * np.uint8(255) if joined.dtype == bool else joined

    def _reduced(self, level: int, box: Box, factor: int) -> Image.Image:
        """A region with each `factor` × `factor` pixels averaged, read in blocks."""
        rows = -(-_BLOCK_ROWS // factor) * factor
        pixel = self.stack.channels * self.stack.pages[0].dtype.itemsize
        columns = max(1, _BLOCK_BYTES // (rows * pixel * factor)) * factor
        if factor == 1 and math.prod(box.size) * pixel <= _BLOCK_BYTES:
            return self._to_rgb(self._bands(level, box))
        result = Image.new("RGB", (-(-box.size[0] // factor), -(-box.size[1] // factor)))
        for y in range(box.top, box.bottom, rows):
            for x in range(box.left, box.right, columns):
                block = Box(x, y, min(x + columns, box.right), min(y + rows, box.bottom))
                part = self._to_rgb(self._bands(level, block)).reduce(factor)
                result.paste(part, ((x - box.left) // factor, (y - box.top) // factor))
        return result

    @cached_property
    def _conversion(self) -> tuple[Scaler, bool]:
        """One scale for all regions, and whether the last band is transparency."""
        if not self._is_deep and not self.stack.pages[0].extrasamples:
            return self._scaler, False
        has_alpha = not self._channels and alpha_of(self.stack, self.sample) is not None
        to_image(self.stack, self.sample, self._scaler, self._channels)
        low, high = self._scaler.window or (0, 255)
        return Scaler(f"{low!r}:{high!r}"), has_alpha

    def _to_rgb(self, bands: np.ndarray) -> Image.Image:
        scaler, has_alpha = self._conversion
        image = to_image(self.stack, bands, scaler, self._channels, has_alpha)
        if image.mode == "RGB":
            return image
        layer, result = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        result.paste(layer, mask=layer)
        return result


def open_slide(
    file: BinaryIO, scaler: Scaler, channels: Channels, most_at_once: int
) -> Slide | None:
    """A TIFF as a `Slide`, if it is a microscope's pyramid or has over `LARGE_PIXELS`.

    None for any other, and for one of up to `most_at_once` pixels that cannot be read in regions.
    """
    import tifffile

    file.seek(0)
    try:
        tiff = tifffile.TiffFile(file, _multifile=False)
        first = tiff.pages.first
        pixels = first.imagewidth * first.imagelength
        if pixels <= LARGE_PIXELS and not (first.is_tiled or tiff.is_svs):
            return None
        slide = Slide(tiff, file, scaler, channels)
    except Exception:  # The ordinary reader is tried next, and reports the error.
        return None
    is_scan = tiff.is_svs or (slide.is_pyramid and slide.magnification)
    if pixels <= LARGE_PIXELS and not is_scan:
        return None
    if pixels > MAX_SLIDE_PIXELS:
        raise ValueError(
            f"its {slide.size[0]} x {slide.size[1]} pixels are over the limit of "
            f"{MAX_SLIDE_PIXELS // 10**9} billion for a slide"
        )
    if not slide.is_complete:
        raise ValueError("the file is cut short; copy it again")
    if not (obstacle := _obstacle(slide.stack.pages[0])):
        return slide
    if pixels <= most_at_once and not is_scan:
        return None
    raise obstacle


def _obstacle(page: Any) -> Exception | None:
    """Why a page cannot be read in regions."""
    fix = "save it as a tiled TIFF in grey or RGB, as `vips tiffsave --tile --pyramid` does"
    is_jpeg_colour = page.photometric == _YCBCR and page.compression in _JPEG
    if page.dtype is None or not (page.photometric in _GREY_OR_RGB or is_jpeg_colour):
        return ValueError(f"a palette or colour model like its own is not read in regions; {fix}")
    if page.tags.valueof("Orientation", 1) != 1 or page.imagedepth > 1:
        return ValueError(f"it is a volume, or is stored turned; {fix}")
    if segment_bytes(page) > MAX_SEGMENT_BYTES:
        limit = MAX_SEGMENT_BYTES // 2**20
        return ValueError(f"it is compressed in pieces of over {limit} MiB; {fix}")
    if page.compression not in _BUILT_IN or page.predictor > 2:
        try:
            import imagecodecs  # noqa: F401
        except ImportError:
            return missing_extra("its compression", "imagecodecs", "slides")
    return None


def _magnification(tiff: Any) -> float | None:
    page, micrometres = tiff.pages.first, None
    with suppress(ValueError, KeyError, TypeError, ZeroDivisionError):
        if tiff.is_svs:
            stated = dict(re.findall(r"\|(MPP|AppMag) = ([\d.]+)", page.description))
            micrometres = float(stated.get("MPP") or 10 / float(stated["AppMag"]))
        elif tiff.is_ome and "PhysicalSizeX=" in page.description:
            stated = dict(re.findall(r'PhysicalSizeX(Unit|)="([^"]*)"', page.description)[::-1])
            micrometres = float(stated[""]) * _OME_MICROMETRES[stated.get("Unit", "µm")]
        else:
            pixels, length = page.tags.valueof("XResolution")
            micrometres = _MICROMETRES[page.resolutionunit] * length / pixels
    return 10 / micrometres if micrometres and 0.01 < micrometres < _COARSEST_MICROSCOPE else None
