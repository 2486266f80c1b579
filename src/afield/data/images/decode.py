"""Decoding a file's bytes to pixels, without changing Pillow's process-wide settings."""

import io
import sys
from contextlib import closing
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
from PIL import Image, ImageFile

from afield.data.images.channels import Channels
from afield.data.images.dicom import decode_dicom, dicom_extent
from afield.data.images.formats import HEADER_BYTES, sniff_format, why_no_image
from afield.data.images.intensity import Scaler
from afield.data.images.overview import overview
from afield.data.images.segments import Box
from afield.data.images.slides import Slide, open_slide
from afield.data.images.tiff import (
    NO_DATA_TAG,
    is_ordinary,
    no_data,
    open_stack,
    read_bands,
    to_image,
)
from afield.errors import import_extra

MAX_PIXELS = 210_000_000  # Phones reach 200 megapixels.
MAX_FILE_BYTES = MAX_DECODED_BYTES = 2**31
JPEG_END = b"\xff\xd9"

_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

Image.init()


class TooManyPixelsError(ValueError):
    """An image's header states more than `MAX_PIXELS`, or than `MAX_DECODED_BYTES`."""


class Extent(NamedTuple):
    """An image's size, and the bytes that all its bands take once they are decoded."""

    width: int
    height: int
    nbytes: int

    @property
    def equivalent_pixels(self) -> int:
        """The pixels of an ordinary photo, at four bytes each, that takes as much memory."""
        return max(self.width * self.height, self.nbytes // 4)


class Decoded(NamedTuple):
    """Pixels in the file's own mode and orientation."""

    image: Image.Image
    truncated: bool = False
    has_chosen_channels: bool = False


def stated_size(file: BinaryIO) -> tuple[int, int]:
    """Width and height as the header states them. Raises if the header is bad."""
    return stated_extent(file)[:2]


def stated_extent(file: BinaryIO, channels: Channels = ()) -> Extent:
    """What `decode` would make, from the header alone. Raises if that is bad or over a limit."""
    if slide := slide_in(file, Scaler("full"), channels):
        return Extent(*slide.size, slide.stack.nbytes)
    kind = format_of(file)
    if kind == "DICOM":
        return _checked(*dicom_extent(file))
    if kind == "TIFF" and (stack := open_stack(file, channels)) and not is_ordinary(stack):
        return _checked(*stack.size, stack.nbytes)
    image = _open_heif(file) if kind == "HEIF" else _open(file, kind)
    depth = 8 if kind != "HEIF" and _is_deep_colour(image, kind) else 4
    width, height = image.size
    return Extent(width, height, width * height * depth)


def decode(
    file: BinaryIO, scaler: Scaler, min_size: int | None, channels: Channels = ()
) -> Decoded:
    """Decode the first picture of a seekable file. Raises whatever its decoder raises."""
    if slide := slide_in(file, scaler, channels):
        with closing(slide):
            return Decoded(_decode_slide(slide, scaler, min_size), has_chosen_channels=True)
    kind = format_of(file)
    if kind == "HEIF":
        return Decoded(_open_heif(file).to_pillow())
    if kind == "JPEG":
        return _decode_jpeg(file, min_size)
    if kind == "DICOM":
        _checked(*dicom_extent(file))
        return Decoded(decode_dicom(file, scaler))
    if kind == "TIFF" and (stack := open_stack(file, channels)) and not is_ordinary(stack):
        _checked(*stack.size, stack.nbytes)
        if (bands := read_bands(stack, file)) is not None:
            return Decoded(to_image(stack, bands, scaler, channels), has_chosen_channels=True)
    image = _open(file, kind)
    if _is_deep_colour(image, kind):
        return Decoded(_decode_deep_colour(image, file, kind, scaler))
    image.load()
    return Decoded(image)


def slide_in(file: BinaryIO, scaler: Scaler, channels: Channels = ()) -> Slide | None:
    """The file as a `Slide`, if it is one to read in regions."""
    file.seek(0)
    is_tiff = sniff_format(file.read(HEADER_BYTES)) == "TIFF"
    return open_slide(file, scaler, channels, MAX_PIXELS) if is_tiff else None


def no_data_in(image: Image.Image, pixels: np.ndarray) -> np.ndarray | None:
    """Where the values of a Pillow image are no data, if it is a GeoTIFF."""
    return no_data(pixels, getattr(image, "tag_v2", {}).get(NO_DATA_TAG))


def format_of(file: BinaryIO) -> str:
    """The name of a file's format. Raises if it is no image, or too large."""
    if file.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB")
    file.seek(0)
    header = file.read(HEADER_BYTES)
    kind = sniff_format(header)
    if kind is None:
        raise ValueError(why_no_image(header))
    return kind


def _open(file: BinaryIO, kind: str) -> ImageFile.ImageFile:
    # Image.open would apply Pillow's global pixel limit, which is below a modern phone's photos.
    file.seek(0)
    image = Image.OPEN[kind][0](file, "")
    _checked(*image.size)
    return image


def _open_heif(file: BinaryIO) -> Any:
    pillow_heif = import_extra("pillow_heif", "HEIF", "heif")
    file.seek(0)
    heif = pillow_heif.open_heif(file)
    _checked(*heif.size)
    return heif


def _checked(width: int, height: int, nbytes: int = 0) -> Extent:
    if width * height > MAX_PIXELS:
        raise TooManyPixelsError(
            f"its {width} x {height} pixels are over the limit of "
            f"{MAX_PIXELS // 10**6} million; scale it down, or save it as a tiled TIFF"
        )
    if nbytes > MAX_DECODED_BYTES:
        raise TooManyPixelsError(
            f"its bands take {nbytes / 2**30:.1f} GiB, over the limit of "
            f"{MAX_DECODED_BYTES // 2**30} GiB; save fewer bands or cut it into tiles"
        )
    return Extent(width, height, nbytes)


def _decode_slide(slide: Slide, scaler: Scaler, min_size: int | None) -> Image.Image:
    if scaler.is_survey:  # Any region measures the levels of the whole.
        return slide.read(Box(0, 0, 1, 1))
    if min_size:
        return overview(slide, min_size)
    if slide.size[0] * slide.size[1] > MAX_PIXELS:
        raise TooManyPixelsError(
            f"its {slide.size[0]} x {slide.size[1]} pixels are over the limit of "
            f"{MAX_PIXELS // 10**6} million for a whole image; pass min_size for an overview"
        )
    return slide.read(Box(0, 0, *slide.size))


def _decode_jpeg(file: BinaryIO, min_size: int | None) -> Decoded:
    def load(stream: BinaryIO) -> Image.Image:
        image = _open(stream, "JPEG")
        if min_size:
            image.draft(None, (min_size, min_size))
        image.load()
        return image

    try:
        return Decoded(load(file))
    except OSError as error:
        if "truncated" not in str(error):
            raise
    # Given the missing end marker, libjpeg fills in the rest of the picture.
    file.seek(0)
    return Decoded(load(io.BytesIO(file.read() + JPEG_END)), truncated=True)


def _raw_mode(image: ImageFile.ImageFile) -> str:
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _is_deep_colour(image: ImageFile.ImageFile, kind: str) -> bool:
    return image.mode in ("RGB", "RGBA") and kind in ("PNG", "TIFF") and ";16" in _raw_mode(image)


def _decode_deep_colour(
    image: ImageFile.ImageFile, file: BinaryIO, kind: str, scaler: Scaler
) -> Image.Image:
    """Decode 16-bit colour, of which Pillow keeps only the high byte.

    That leaves 12-bit data almost black. Decoding again with swapped byte order gives the low byte.
    """
    raw_mode = _raw_mode(image)
    high = np.array(image)
    if raw_mode == "LA;16B":
        low = _decode_as(file, kind, "RGBA")[..., 1:2]
    elif raw_mode[:-1] in ("RGB;16", "RGBA;16", "RGBX;16"):
        low = _decode_as(file, kind, raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]])[..., :3]
    else:
        low = high[..., :3]
    colours = high[..., :3].astype(np.uint16) << 8 | low
    high[..., :3] = scaler(colours, no_data_in(image, colours))
    result = Image.fromarray(high)
    if "exif" in image.info and kind == "PNG":
        result.info["exif"] = image.info["exif"]
    return result


def _decode_as(file: BinaryIO, kind: str, raw_mode: str) -> np.ndarray:
    image = _open(file, kind)
    image.tile = [
        tile._replace(
            args=raw_mode if isinstance(tile.args, str) else (raw_mode, *cast(tuple, tile.args)[1:])
        )
        for tile in image.tile
    ]
    return np.asarray(image)
