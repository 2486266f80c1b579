"""TIFFs with more than 8 bits or with extra channels, which Pillow refuses or misreads."""

import math
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from afield.data.images.channels import Channels, as_rgb, chosen_positions, is_transparency
from afield.data.images.intensity import Scaler, full_range, to_8_bits

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE = 0, 1, 2, 3
_PREMULTIPLIED, _ALPHA = 1, 2
_MOST_USUAL_BANDS = 32
NO_DATA_TAG = 42113  # GDAL's.


class Stack(NamedTuple):
    """The `tifffile` pages that hold a picture's channels, and how many other pages there are.

    `rows` is the series of a file whose pages are the picture's rows, each width × channels.
    """

    pages: list[Any]
    other_pages: int
    rows: Any = None

    @property
    def size(self) -> tuple[int, int]:
        if self.rows is not None:
            return self.rows.shape[-2], self.rows.shape[-3]
        return self.pages[0].imagewidth, self.pages[0].imagelength

    @property
    def channels(self) -> int:
        if self.rows is not None:
            return self.rows.shape[-1]
        return len(self.pages) * self.pages[0].samplesperpixel

    @property
    def nbytes(self) -> int:
        """What decoding takes. A tile is decoded whole, even if it is larger than the picture."""
        first = self.pages[0]
        tile = math.prod(first.chunks) * first.bitspersample // 8 if first.is_tiled else 0
        return max(tile, first.nbytes * len(self.pages) if self.rows is None else self.rows.nbytes)


def open_stack(file: BinaryIO, channels: Channels = ()) -> Stack | None:
    """The first picture of a grey or RGB TIFF. None for any other kind."""
    import tifffile

    file.seek(0)
    try:
        tiff = tifffile.TiffFile(file, _multifile=False)
        first = tiff.pages.first
        # ImageJ stores the colour in which it shows a channel as a palette.
        is_tinted = first.photometric == _PALETTE and tiff.is_imagej and tiff.pages.is_multipage
        if first.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and not is_tinted:
            return None
        if not tiff.pages.is_multipage:
            return Stack([first], 0)
        series: Any = tiff.series[0]
        if _has_bands_last(series):
            return Stack([first], math.prod(series.shape[:-3]) - 1, series)
        pages = [page.aspage() for page in channel_pages(tiff, channels)]
        overviews = sum(len(level) for level in series.levels[1:] if not first.subifds)
        return Stack(pages, len(tiff.pages) - overviews - len(pages))
    except Exception:  # Pillow is tried next, and reports the error.
        return None


def _has_bands_last(series: Any) -> bool:
    """Whether `tifffile.imwrite` was given height × width × bands, and made a page of each row."""
    if series.kind != "shaped" or series.keyframe.samplesperpixel > 1 or series.ndim < 3:
        return False
    height, width, bands = series.shape[-3:]
    if series.keyframe.shape != (width, bands):
        return False
    if series.axes[-3] != "Q":  # The writer has named the axes.
        return series.axes[-3:-1] == "YX"
    side = min(height, width)
    return bands <= max(min(side - 1, _MOST_USUAL_BANDS), side // 2) or height == width != bands


def channel_pages(tiff: Any, channels: Channels, level: int = 0) -> list[Any]:
    """The pages along the channel axis, at the first depth and time."""
    series = tiff.series[0].levels[level]
    first = series.keyframe
    if first.samplesperpixel > 1:
        return [series[0]]
    axes = series.axes[: -len(first.shape)]
    if "C" in axes:
        step = math.prod(series.shape[axes.index("C") + 1 : len(axes)])
        return [series[step * channel] for channel in range(series.shape[axes.index("C")])]
    if not channels:  # Pages of no stated meaning are channels only on request.
        return [series[0]]
    # Pages that were written one at a time are each a series.
    alike = (x for x in tiff.series if (x.keyframe.shape, x.dtype) == (first.shape, first.dtype))
    return [page for each in alike for page in each]


def is_ordinary(stack: Stack) -> bool:
    """Whether it is plain grey or RGB of up to 8 bits, which Pillow reads in every compression."""
    page = stack.pages[0]
    return page.bitspersample <= 8 and stack.channels == (3 if page.photometric == _RGB else 1)


def read_bands(stack: Stack, file: BinaryIO) -> np.ndarray | None:
    """Height × width × channels. None if only Pillow can decode it, and would alter the bands."""
    first, shape = stack.pages[0], (*stack.size[::-1], -1)
    try:
        if stack.rows is not None:
            bands = [stack.rows.asarray(maxworkers=1).reshape(-1, *stack.rows.shape[-3:])[0]]
        else:
            planes = [page.asarray(squeeze=False, maxworkers=1)[:, 0] for page in stack.pages]
            bands = [np.moveaxis(each, 0, -1).reshape(shape) for each in planes]
    except (ValueError, NotImplementedError, ImportError):  # A codec that tifffile lacks: LZW.
        if stack.rows is not None or not _pillow_reads_rightly(first):
            raise
        is_deep_colour = first.bitspersample > 8 and first.samplesperpixel > 1
        is_turned = first.tags.valueof("Orientation", 1) != 1
        if is_deep_colour or is_turned or _PREMULTIPLIED in first.extrasamples:
            return None
        bands = [_pillow_page(file, page.index).reshape(shape) for page in stack.pages]
    joined = bands[0] if len(bands) == 1 else np.dstack(bands)
    return joined * np.uint8(255) if joined.dtype == bool else joined


def alpha_of(stack: Stack, bands: np.ndarray, is_alpha: bool | None = None) -> np.ndarray | None:
    """The last band in 8 bits, if it is transparency. `is_alpha` settles that for a region."""
    kinds = tuple(stack.pages[0].extrasamples)
    if is_alpha is False or kinds not in ((_PREMULTIPLIED,), (_ALPHA,)):
        return None
    alpha = bands[..., -1]
    alpha = alpha if alpha.dtype == np.uint8 else to_8_bits(alpha, *full_range(alpha))
    return alpha if is_alpha or kinds == (_PREMULTIPLIED,) or is_transparency(alpha) else None


def to_image(
    stack: Stack,
    bands: np.ndarray,
    scaler: Scaler,
    channels: Channels,
    has_alpha: bool | None = None,
) -> Image.Image:
    """The chosen bands in 8 bits, with the file's orientation and any transparency."""
    page = stack.pages[0]
    alpha = None if channels else alpha_of(stack, bands, has_alpha)
    positions = chosen_positions(bands.shape[2] - (alpha is not None), channels)
    colours = bands if positions == list(range(bands.shape[2])) else bands[..., positions]
    if colours.dtype != np.uint8:
        colours = scaler(colours, no_data(colours, page.tags.valueof(NO_DATA_TAG)))
    mode, pixels = "RGB", as_rgb(255 - colours if page.photometric == _WHITE_IS_ZERO else colours)
    if alpha is not None:
        is_premultiplied = page.extrasamples[0] == _PREMULTIPLIED
        mode, pixels = "RGBa" if is_premultiplied else "RGBA", np.dstack([pixels, alpha])
    image = Image.frombytes(mode, (bands.shape[1], bands.shape[0]), pixels.tobytes())
    image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
    return image


def no_data(pixels: np.ndarray, tag: str | None) -> np.ndarray | None:
    """Where a GeoTIFF has the value that its tag reserves for no data."""
    if tag is None and pixels.dtype.kind == "f":  # Cutting tiles often loses the tag.
        found = (pixels == -9999) | (pixels <= np.float64(-3.4e38))
        return found if found.any() else None
    try:
        value = float(str(tag).replace(",", "."))
    except ValueError:
        return None
    if pixels.dtype.kind == "f" and abs(value) > 1e38:  # The type's limit, in too few digits.
        return np.isclose(pixels, np.float64(value), rtol=1e-5)
    return pixels == value


def _pillow_page(file: BinaryIO, index: int) -> np.ndarray:
    file.seek(0)
    image = TiffImagePlugin.TiffImageFile(file)
    image.seek(index)
    return np.asarray(image)


def _pillow_reads_rightly(page: Any) -> bool:
    is_raw_planar = page.shaped[0] > 1 and page.compression == 1
    has_right_byte_order = page.dtype in (np.uint8, np.uint16) or page.parent.byteorder == "<"
    is_misread = page.photometric == _WHITE_IS_ZERO or page.dtype == np.uint32 or is_raw_planar
    return has_right_byte_order and not is_misread
