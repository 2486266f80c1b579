"""`read_image`: the image reader that training and prediction share."""

import io
import logging
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from afield.data.images.arrays import image_from_array, is_array
from afield.data.images.channels import Channels, as_rgb, chosen_positions, parse_channels
from afield.data.images.decode import Decoded, decode
from afield.data.images.intensity import DEFAULT_INTENSITY, parse_intensity, to_8_bits
from afield.errors import AfieldError, first_line

logger = logging.getLogger(__name__)

# Pillow's default limit. It warns of, and at twice this refuses, a crop of more pixels.
_MOST_PIXELS_TO_CROP = 89_478_485
# Marks a result, so that reading it again does not choose among the chosen channels.
_CHOSEN = "afield_channels"


class UnreadableImageError(AfieldError):
    """An image cannot be decoded. The message names it and the cause."""


def read_image(
    source: Any,
    *,
    intensity: str = DEFAULT_INTENSITY,
    min_size: int | None = None,
    name: str | None = None,
    channels: Sequence[int] = (),
) -> Image.Image:
    """Decode an image to 8-bit RGB, with EXIF orientation applied and transparency on white.

    `source` is a path, bytes, a binary file, a PIL image, a NumPy array or a tensor.
    `intensity` is the rule for pixels of more than 8 bits: auto, full, stretch or LOW:HIGH.
    With `min_size`, a large image may come at a reduced size whose sides are at least that long.
    `name` is what messages call the image.
    `channels` are those to use as red, green and blue, counted from 1. A single one is grey.
    """
    parse_intensity(intensity)
    name = name or _name_of(source)
    image, truncated = load_image(source, name, intensity, min_size, parse_channels(channels))
    if truncated:
        _warn_once(truncation_message(name))
    return image


def load_image(
    source: Any, name: str, intensity: str, min_size: int | None, channels: Channels = ()
) -> tuple[Image.Image, bool]:
    """`read_image`, and whether the file is truncated, for callers that report that themselves."""
    with unreadable_as_error(name):
        if isinstance(source, Image.Image):
            source.load()
            decoded = Decoded(source, has_chosen_channels=source.info.get(_CHOSEN) == channels)
        elif is_array(source):
            decoded = Decoded(image_from_array(source, intensity, channels), False, True)
        else:
            with open_binary(source) as file:
                decoded = decode(file, intensity, min_size, channels)
        to_choose = () if decoded.has_chosen_channels else channels
        image = _to_upright_rgb(decoded.image, intensity, to_choose)
        is_huge = image.width * image.height > _MOST_PIXELS_TO_CROP
        if min_size and is_huge and min(image.size) >= 2 * min_size:
            image = image.reduce(2)
    if channels:
        image.info[_CHOSEN] = channels
    return image, decoded.truncated


def truncation_message(name: str) -> str:
    """The warning for a JPEG that ends early."""
    return f"{name} is cut short. It is used with the missing part filled in; copy it again."


@contextmanager
def unreadable_as_error(name: str) -> Iterator[None]:
    """Turn any failure into an `UnreadableImageError`: on damaged files decoders raise anything."""
    try:
        yield
    except UnreadableImageError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        if isinstance(error, MemoryError):
            cause = "there is not enough memory to decode it"
        raise UnreadableImageError(f"Cannot read {name}: {cause}.") from error


@contextmanager
def open_binary(source: Any) -> Iterator[BinaryIO]:
    """A seekable file that starts at the image, from a path, bytes or a binary file."""
    if isinstance(source, str | os.PathLike):
        # Opening a named pipe would wait for ever.
        if not stat.S_ISREG(os.stat(source).st_mode):  # noqa: PTH116
            raise ValueError("it is not a regular file")
        with open(source, "rb") as file:  # noqa: PTH123
            yield file
    elif isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif hasattr(source, "read"):
        yield io.BytesIO(source.read())
    else:
        raise TypeError("an image is a path, bytes, a binary file, a PIL image, array or tensor")


def _name_of(source: object) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) else f"the given {type(source).__name__}"


@lru_cache(maxsize=4096)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _to_upright_rgb(image: Image.Image, intensity: str, channels: Channels) -> Image.Image:
    source = image
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        pixels = np.asarray(image)
        grey = to_8_bits(pixels, intensity)
        if "transparency" in image.info:
            grey[pixels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if channels:
        bands = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        result = Image.fromarray(as_rgb(bands[..., chosen_positions(bands.shape[2], channels)]))
    elif image.has_transparency_data:
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        result = Image.new("RGB", image.size, "white")
        result.paste(layer, mask=layer)
    else:
        result = image.convert("RGB")
    # Without its metadata the result is not rotated again when it is read again.
    result.info = {}
    with suppress(Exception):  # Damaged metadata is no reason to lose the picture.
        result.getexif()[ExifTags.Base.Orientation] = source.getexif()[ExifTags.Base.Orientation]
    ImageOps.exif_transpose(result, in_place=True)
    return result
