"""`read_image`: the image reader that training and prediction share."""

import io
import logging
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from afield.data.images.arrays import image_from_array, is_array
from afield.data.images.channels import Channels, as_rgb, chosen_positions, parse_channels
from afield.data.images.decode import Decoded, decode, no_data_in
from afield.data.images.intensity import DEFAULT_INTENSITY, Levels, Scaler
from afield.errors import AfieldError, first_line

logger = logging.getLogger(__name__)

# As `min_size`, it leaves an ordinary image whole, and gives the largest overview of a slide.
LARGEST = 2**16
# Pillow's default limit. It warns of, and at twice this refuses, a crop of more pixels.
_MOST_PIXELS_TO_CROP = 89_478_485
# Marks a result, so that reading it again does not choose among the chosen channels.
_CHOSEN = "afield_channels"
_SCALED_ALONE = "afield_scaled_alone"
_REPEAT_SECONDS = 60  # A server must go on saying that its images do not fit.
_reported_levels: dict[tuple[str, str], float] = {}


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
    `intensity` is the rule for pixels of more than 8 bits: auto, full, stretch, LOW:HIGH,
    or a model's `preprocessing.intensity`. Here `auto` can only scale the image alone.
    With `min_size`, a large image may come at a reduced size whose sides are at least that long.
    A slide or large TIFF then comes as an overview of at most 4 million pixels.
    `name` is what messages call the image.
    `channels` are those to use as red, green and blue, counted from 1. A single one is grey.
    """
    name = name or name_of(source)
    image, truncated = load_image(source, name, intensity, min_size, parse_channels(channels))
    if truncated:
        _warn_once(truncation_message(name))
    return image


def load_image(
    source: Any, name: str, intensity: str, min_size: int | None, channels: Channels = ()
) -> tuple[Image.Image, bool]:
    """`read_image`, and whether the file is truncated, for callers that report that themselves."""
    scaler = Scaler(intensity)
    with unreadable_as_error(name):
        decoded = _decode_any(source, scaler, min_size, channels)
        to_choose = () if decoded.has_chosen_channels else channels
        image = _to_upright_rgb(decoded.image, scaler, to_choose)
        is_huge = image.width * image.height > _MOST_PIXELS_TO_CROP
        if min_size and is_huge and min(image.size) >= 2 * min_size:
            image = image.reduce(2)
    if channels:
        image.info[_CHOSEN] = channels
    if scaler.ranges:
        _report_level(source, name, intensity, scaler)
    elif scaler.levels:
        image.info[_SCALED_ALONE] = True
    return image, decoded.truncated


def read_levels(source: Any, channels: Channels = ()) -> Levels | None:
    """What `auto` would remove from an image by scaling it alone. None for an 8-bit picture."""
    scaler = Scaler(DEFAULT_INTENSITY, is_survey=True)
    with unreadable_as_error(name_of(source)):
        _to_8_bit_image(_decode_any(source, scaler, 1, channels).image, scaler)
    return scaler.levels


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


def name_of(source: object) -> str:
    """What messages call an image."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) else f"the given {type(source).__name__}"


@lru_cache(maxsize=4096)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _report_level(source: Any, name: str, intensity: str, scaler: Scaler) -> None:
    """Warn of an image that does not fit a model's measured range, once a minute for a folder."""
    warning = scaler.warning
    if isinstance(source, Image.Image) and source.info.get(_SCALED_ALONE):
        warning = (
            "was scaled alone by read_image, and this model needs the original values. "
            "Pass the file itself."
        )
    elif isinstance(source, str | os.PathLike | bytes) and scaler.levels is None:
        warning = "has 8 bits or no data, and this model compares values of more than 8 bits."
    is_file = isinstance(source, str | os.PathLike)
    key = intensity, os.path.dirname(name) if is_file else ""  # noqa: PTH120
    if warning and time.monotonic() >= _reported_levels.get(key, 0):
        _reported_levels[key] = time.monotonic() + _REPEAT_SECONDS
        logger.warning("%s %s Other such images beside it are not listed.", name, warning)


def _decode_any(source: Any, scaler: Scaler, min_size: int | None, channels: Channels) -> Decoded:
    if isinstance(source, Image.Image):
        source.load()
        return Decoded(source, has_chosen_channels=source.info.get(_CHOSEN) == channels)
    if is_array(source):
        return Decoded(image_from_array(source, scaler, channels), has_chosen_channels=True)
    with open_binary(source) as file:
        return decode(file, scaler, min_size, channels)


def _to_8_bit_image(image: Image.Image, scaler: Scaler) -> Image.Image:
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        return image
    pixels = np.asarray(image)
    if "transparency" not in image.info:
        return Image.fromarray(scaler(pixels, no_data_in(image, pixels)))
    is_clear = pixels == image.info["transparency"]
    return Image.fromarray(np.where(is_clear, np.uint8(255), scaler(pixels, is_clear)))


def _to_upright_rgb(source: Image.Image, scaler: Scaler, channels: Channels) -> Image.Image:
    image = _to_8_bit_image(source, scaler)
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
