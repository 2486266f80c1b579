"""What a file holds that the model will not see: other channels, other pages, or alpha."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageFile

from afield.data.images.channels import Channels, chosen_positions
from afield.data.images.decode import format_of
from afield.data.images.dicom import read_dataset
from afield.data.images.read import open_binary
from afield.data.images.tiff import Stack, alpha_of, is_ordinary, open_stack, read_bands
from afield.errors import listing

Loss = tuple[str, str]  # The kind of problem, and its cause and cure.

_BLENDED = (
    "blended_alpha",
    "its alpha plane varies, and is taken as transparency on white. If it holds measurements, "
    "set data.channels=1,2,3 to ignore it, or name it as channel 4.",
)


def what_is_lost(source: Any, channels: Channels) -> list[Loss]:
    """The losses of an image. Channels that `channels` leaves out on purpose are none."""
    with suppress(Exception):  # Decoding reports a damaged file.
        if isinstance(source, Image.Image):
            return list(_of_pillow_image(source, channels))
        if isinstance(source, str | bytes | os.PathLike):
            with open_binary(source) as file:
                return list(_of_file(file, channels))
    return []


def _of_file(file: BinaryIO, channels: Channels) -> Iterator[Loss]:
    kind = format_of(file)
    if kind == "DICOM":
        header = read_dataset(file, stop_before_pixels=True, specific_tags=["NumberOfFrames"])
        yield from _other_frames(int(header.get("NumberOfFrames") or 1) - 1)
    elif kind == "TIFF" and (stack := open_stack(file, channels)):
        yield from _of_stack(stack, file, channels)
    elif kind not in ("JPEG", "HEIF"):  # Their further pictures are previews and depth maps.
        file.seek(0)
        yield from _of_pillow_image(Image.OPEN[kind][0](file, ""), channels)


def _of_pillow_image(
    image: Image.Image | ImageFile.ImageFile, channels: Channels
) -> Iterator[Loss]:
    if image.has_transparency_data and not channels:
        lowest, highest = image.convert("RGBA").getchannel("A").getextrema()
        if lowest != highest:
            yield _BLENDED
    if image.format != "MPO":
        yield from _other_frames(getattr(image, "n_frames", 1) - 1)


def _of_stack(stack: Stack, file: BinaryIO, channels: Channels) -> Iterator[Loss]:
    could_be_channels = stack.channels == 1 and not channels
    yield from _other_frames(stack.other_pages, could_be_channels)
    if channels or is_ordinary(stack):
        return
    if (bands := read_bands(stack, file)) is None:
        file.seek(0)
        yield from _of_pillow_image(Image.OPEN["TIFF"][0](file, ""), channels)
        return
    count = bands.shape[2]
    varying = np.flatnonzero(np.fmax.reduce(bands, (0, 1)) > np.fmin.reduce(bands, (0, 1)))
    if alpha_of(stack, bands) is not None:
        count -= 1
        if count in varying:
            yield _BLENDED
    used = chosen_positions(count, channels)
    if dropped := [position + 1 for position in varying if used[-1] < position < count]:
        yield (
            "dropped_channel",
            f"the first three of its {count} channels are used as red, green and blue, but not "
            f"channel {listing(dropped)}. Choose with data.channels, as in {count},1,2.",
        )


def _other_frames(count: int, could_be_channels: bool = False) -> Iterator[Loss]:
    if count > 0:
        cure = "Save those that matter as files of their own."
        if could_be_channels:
            cure = f"If they are channels, choose up to three with data.channels. {cure}"
        yield "dropped_page", f"{count:,} further page(s) or frame(s) are left out. {cure}"
