"""Opening each image once: whether it can be read, what is lost of it, and which are the same."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageFile

from afield.data.catalogue import Catalogue
from afield.data.digests import sha256_of
from afield.data.images.channels import Channels, chosen_positions
from afield.data.images.decode import JPEG_END, format_of, slide_in, stated_size
from afield.data.images.dicom import read_dataset
from afield.data.images.formats import HEADER_BYTES, sniff_format
from afield.data.images.intensity import Scaler
from afield.data.images.read import (
    UnreadableImageError,
    load_image,
    open_binary,
    truncation_message,
    unreadable_as_error,
)
from afield.data.images.tiff import Stack, alpha_of, is_ordinary, open_stack, read_bands
from afield.data.loading.threads import chunks, default_threads, map_batches
from afield.data.problems import Problem, counted
from afield.data.readers.datasets import RANDOM_TRANSFORM
from afield.data.settings import DataSettings
from afield.data.stores import FileStore
from afield.errors import listing
from afield.progress import Progress

TINY_SIDE = 16
_CHUNK = 64
_ENDINGS = {"JPEG": JPEG_END, "PNG": b"IEND\xaeB`\x82"}
Loss = tuple[str, str]  # The kind of problem, and its cause and fix.

_BLENDED = (
    "blended_alpha",
    "its alpha plane varies, and is taken as transparency on white. If it holds measurements, "
    "set data.channels=1,2,3 to ignore it, or name it as channel 4.",
)


@dataclass(frozen=True, eq=False)
class Inspection:
    """What reading one domain showed. `digests` has 64 bits per image, or 0 if it is unreadable."""

    digests: np.ndarray
    problems: list[Problem]


def inspect_images(
    catalogue: Catalogue,
    domain: str,
    settings: DataSettings,
    progress: Progress,
    *,
    decode_all: bool,
) -> Inspection:
    """Hash images and read their headers. Only suspects are decoded, unless `decode_all`."""
    indices, digests = catalogue.indices(domain), np.zeros(len(catalogue), np.uint64)
    changing = {found.path for found in catalogue.problems if found.kind == RANDOM_TRANSFORM}
    losses: list[tuple[int, str, str]] = []

    def inspect(chunk: list[int]) -> list[Problem]:
        problems: list[Problem] = []
        for index in chunk:
            name = catalogue.name(index)
            try:
                source = catalogue.source(index)
                digest, size, truncated = _inspect(source, name, settings, decode_all)
            except UnreadableImageError as error:
                message = f"{error} It is left out; replace it or remove it."
                problems.append(Problem("unreadable", name, message))
                continue
            if catalogue.domain(index) in changing:
                digest = hashlib.sha256(name.encode(errors="replace")).digest()
            digests[index] = int.from_bytes(digest[:8], "big") | 1
            if decode_all or index == chunk[0]:
                losses.extend((index, *loss) for loss in what_is_lost(source, settings.channels))
            if truncated:
                problems.append(Problem("truncated", name, truncation_message(name)))
            if min(size) < TINY_SIDE:
                message = (
                    f"{name} has only {size[0]} x {size[1]} pixels. It is used; "
                    "remove it if it is an icon or a placeholder."
                )
                problems.append(Problem("tiny", name, message))
        return problems

    problems: list[Problem] = []
    # Nothing promises that the caller's own data set is safe to use from threads.
    threads = default_threads() if isinstance(catalogue.store, FileStore) else 0
    batches = ([chunk] for chunk in chunks(indices.tolist(), _CHUNK))
    with progress.task(f"Checking {domain}", len(indices)) as advance:
        for (chunk,), (found,) in map_batches(inspect, batches, threads, ahead=2 * threads):
            problems += found
            advance(len(chunk))
    problems += _loss_problems(catalogue, sorted(losses), is_complete=decode_all)
    return Inspection(digests[indices], problems)


def _loss_problems(
    catalogue: Catalogue, losses: list[tuple[int, str, str]], is_complete: bool
) -> Iterator[Problem]:
    """One problem for each kind of loss, since a domain's files are usually alike."""
    for kind in dict.fromkeys(kind for _, kind, _ in losses):
        (index, _, cause), *others = (loss for loss in losses if loss[1] == kind)
        name, more = catalogue.name(index), ""
        if others:
            number = counted(len(others), "more image") if is_complete else "more images"
            more = f" The same goes for {number} of '{catalogue.domain(index)}'."
        yield Problem(kind, name, f"{name}: {cause}{more}")


def _inspect(
    source: object, name: str, settings: DataSettings, decode: bool
) -> tuple[bytes, tuple[int, int], bool]:
    """The digest, the size, and whether the image is a truncated JPEG."""
    intensity, channels = settings.intensity, settings.channels
    if not isinstance(source, str | os.PathLike):
        image, truncated = load_image(source, name, intensity, None, channels)
        pixels = b"%d " % image.width + image.tobytes()
        return hashlib.sha256(pixels).digest(), image.size, truncated
    with unreadable_as_error(name), open_binary(source) as file:
        size = stated_size(file)
        decode = decode or max(channels, default=0) > 3 or not _ends_properly(file)
        digest = sha256_of(source)
    return digest, size, decode and load_image(source, name, intensity, 1, channels)[1]


def _ends_properly(file: BinaryIO) -> bool:
    file.seek(0)
    ending = _ENDINGS.get(sniff_format(file.read(HEADER_BYTES)) or "", b"")
    file.seek(-len(ending), io.SEEK_END)
    return file.read() == ending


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
    if slide := slide_in(file, Scaler("full"), channels):  # Its other pages are levels and labels.
        if not channels and slide.stack.channels > 3:
            yield from _of_bands(slide.stack, slide.sample)
        return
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
    else:
        yield from _of_bands(stack, bands)


def _of_bands(stack: Stack, bands: np.ndarray) -> Iterator[Loss]:
    count = bands.shape[2]
    varying = np.flatnonzero(np.fmax.reduce(bands, (0, 1)) > np.fmin.reduce(bands, (0, 1)))
    if alpha_of(stack, bands) is not None:
        count -= 1
        if count in varying:
            yield _BLENDED
    used = chosen_positions(count, ())
    if dropped := [position + 1 for position in varying if used[-1] < position < count]:
        yield (
            "dropped_channel",
            f"the first three of its {count} channels are used as red, green and blue, but not "
            f"channel {listing(dropped)}. Choose with data.channels, as in {count},1,2.",
        )


def _other_frames(count: int, could_be_channels: bool = False) -> Iterator[Loss]:
    if count > 0:
        fix = "Save those that matter as files of their own."
        if could_be_channels:
            fix = f"If they are channels, choose up to three with data.channels. {fix}"
        yield "dropped_page", f"{count:,} further page(s) or frame(s) are left out. {fix}"
