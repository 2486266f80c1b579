"""TIFFs of more than 8 bits, of which Pillow refuses many kinds and misreads some."""

from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from afield.data.images.intensity import to_8_bits

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED, _ALPHA = 1, 2
_MAX_BYTES = 2**31


def deep_page(file: BinaryIO) -> Any:
    """The first page as a `tifffile.TiffPage`, if it is grey or RGB with more than 8 bits."""
    import tifffile

    file.seek(0)
    try:
        page = tifffile.TiffFile(file).pages.first
        is_plain = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        return page if is_plain and page.bitspersample > 8 else None
    except Exception:  # Pillow is tried next, and reports the error.
        return None


def decode_page(page: Any, intensity: str) -> Image.Image | None:
    """The page in 8 bits; None if it needs a codec that only Pillow has, such as LZW."""
    if page.nbytes > _MAX_BYTES:
        raise ValueError(f"its pixels take more than the limit of {_MAX_BYTES // 2**30} GiB")
    try:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    except (ValueError, NotImplementedError, ImportError):
        if _pillow_reads_rightly(page):
            return None
        raise
    bands = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    colours = to_8_bits(bands[..., : 3 if bands.shape[2] >= 3 else 1], intensity)
    if page.photometric == _WHITE_IS_ZERO:
        colours = 255 - colours
    mode, size = "RGB", (page.imagewidth, page.imagelength)
    pixels = np.broadcast_to(colours, (*colours.shape[:2], 3))
    if tuple(page.extrasamples) in ((_PREMULTIPLIED,), (_ALPHA,)):
        mode = "RGBA" if page.extrasamples[0] == _ALPHA else "RGBa"
        pixels = np.dstack([pixels, to_8_bits(bands[..., -1], "full")])
    image = Image.frombytes(mode, size, pixels.tobytes())
    image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
    return image


def _pillow_reads_rightly(page: Any) -> bool:
    is_raw_planar = page.shaped[0] > 1 and page.compression == 1
    has_right_byte_order = page.dtype == np.uint16 or page.parent.byteorder == "<"
    is_misread = page.photometric == _WHITE_IS_ZERO or page.dtype == np.uint32 or is_raw_planar
    return has_right_byte_order and not is_misread
