"""TIFFs with more than 8 bits or with extra channels, which Pillow refuses or misreads."""

from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from afield.data.images.channels import Channels, as_rgb, chosen_positions, is_transparency
from afield.data.images.intensity import to_8_bits

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED, _ALPHA = 1, 2
_MAX_BYTES = 2**31


class Stack(NamedTuple):
    """The `tifffile` pages that hold a picture's channels, and how many other pages there are."""

    pages: list[Any]
    other_pages: int

    @property
    def size(self) -> tuple[int, int]:
        return self.pages[0].imagewidth, self.pages[0].imagelength

    @property
    def channels(self) -> int:
        return len(self.pages) * self.pages[0].samplesperpixel


def open_stack(file: BinaryIO, channels: Channels = ()) -> Stack | None:
    """The first picture of a grey or RGB TIFF. None for any other kind."""
    import tifffile

    file.seek(0)
    try:
        tiff = tifffile.TiffFile(file, _multifile=False)
        first = tiff.pages.first
        if first.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
            return None
        if not tiff.pages.is_multipage:
            return Stack([first], 0)
        series: Any = tiff.series[0]
        pages = [series[place].aspage() for place in _channel_pages(series, channels)]
        overviews = sum(len(level) for level in series.levels[1:] if not first.subifds)
        return Stack(pages, len(tiff.pages) - overviews - len(pages))
    except Exception:  # Pillow is tried next, and reports the error.
        return None


def _channel_pages(series: Any, channels: Channels) -> range:
    """The pages along the channel axis, at the first depth and time."""
    page = series.keyframe
    if page.samplesperpixel > 1:
        return range(1)
    axes = series.axes[: -len(page.shape)]
    if "C" not in axes:  # Pages of no stated meaning are channels only on request.
        return range(len(series) if channels else 1)
    step = int(np.prod(series.shape[axes.index("C") + 1 : len(axes)]))
    return range(0, step * series.shape[axes.index("C")], step)


def is_ordinary(stack: Stack) -> bool:
    """Whether it is plain grey or RGB of up to 8 bits, which Pillow reads in every compression."""
    page = stack.pages[0]
    return page.bitspersample <= 8 and stack.channels == (3 if page.photometric == _RGB else 1)


def read_bands(stack: Stack, file: BinaryIO) -> np.ndarray | None:
    """Height × width × channels. None if only Pillow can decode it, and would alter the bands."""
    if sum(page.nbytes for page in stack.pages) > _MAX_BYTES:
        raise ValueError(f"its pixels take more than the limit of {_MAX_BYTES // 2**30} GiB")
    first, shape = stack.pages[0], (*stack.size[::-1], -1)
    try:
        planes = [page.asarray(squeeze=False, maxworkers=1)[:, 0] for page in stack.pages]
        bands = [np.moveaxis(each, 0, -1).reshape(shape) for each in planes]
    except (ValueError, NotImplementedError, ImportError):  # A codec that tifffile lacks: LZW.
        if not _pillow_reads_rightly(first):
            raise
        is_deep_colour = first.bitspersample > 8 and first.samplesperpixel > 1
        is_turned = first.tags.valueof("Orientation", 1) != 1
        if is_deep_colour or is_turned or _PREMULTIPLIED in first.extrasamples:
            return None
        bands = [_pillow_page(file, page.index).reshape(shape) for page in stack.pages]
    joined = bands[0] if len(bands) == 1 else np.dstack(bands)
    return joined * np.uint8(255) if joined.dtype == bool else joined


def alpha_of(stack: Stack, bands: np.ndarray) -> np.ndarray | None:
    """The last band in 8 bits, if it is transparency."""
    kinds = tuple(stack.pages[0].extrasamples)
    if kinds not in ((_PREMULTIPLIED,), (_ALPHA,)):
        return None
    alpha = _in_8_bits(bands[..., -1], "full")
    return alpha if kinds == (_PREMULTIPLIED,) or is_transparency(alpha) else None


def to_image(stack: Stack, bands: np.ndarray, intensity: str, channels: Channels) -> Image.Image:
    """The chosen bands in 8 bits, with the file's orientation and any transparency."""
    page = stack.pages[0]
    alpha = None if channels else alpha_of(stack, bands)
    positions = chosen_positions(bands.shape[2] - (alpha is not None), channels)
    colours = _in_8_bits(bands[..., positions], intensity)
    mode, pixels = "RGB", as_rgb(255 - colours if page.photometric == _WHITE_IS_ZERO else colours)
    if alpha is not None:
        is_premultiplied = page.extrasamples[0] == _PREMULTIPLIED
        mode, pixels = "RGBa" if is_premultiplied else "RGBA", np.dstack([pixels, alpha])
    image = Image.frombytes(mode, stack.size, pixels.tobytes())
    image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
    return image


def _in_8_bits(pixels: np.ndarray, intensity: str) -> np.ndarray:
    return pixels if pixels.dtype == np.uint8 else to_8_bits(pixels, intensity)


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
