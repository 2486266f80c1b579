"""Opening each image once, to learn whether it can be read and which images are the same."""

import hashlib
import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.images.decode import JPEG_END, stated_size
from afield.data.images.formats import HEADER_BYTES, sniff_format
from afield.data.images.losses import what_is_lost
from afield.data.images.read import (
    UnreadableImageError,
    load_image,
    open_binary,
    truncation_message,
    unreadable_as_error,
)
from afield.data.problems import Problem, counted
from afield.data.readers.datasets import RANDOM_TRANSFORM
from afield.data.settings import DataSettings
from afield.data.stores import FileStore
from afield.progress import Progress

TINY_SIDE = 16
_CHUNK = 64
_ENDINGS = {"JPEG": JPEG_END, "PNG": b"IEND\xaeB`\x82"}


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

    def inspect(chunk: np.ndarray) -> list[Problem]:
        problems: list[Problem] = []
        for index in chunk.tolist():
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

    chunks = [indices[start : start + _CHUNK] for start in range(0, len(indices), _CHUNK)]
    problems: list[Problem] = []
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    # Nothing promises that the caller's own data set is safe to use from threads.
    run = pool.map if isinstance(catalogue.store, FileStore) else map
    try:
        with progress.task(f"Checking {domain}", len(indices)) as advance:
            for chunk, found in zip(chunks, run(inspect, chunks), strict=True):
                problems += found
                advance(len(chunk))
    finally:
        pool.shutdown(cancel_futures=True)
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
        return (
            hashlib.sha256(b"%d " % image.width + image.tobytes()).digest(),
            image.size,
            truncated,
        )
    with unreadable_as_error(name), open_binary(source) as file:
        size = stated_size(file)
        decode = decode or max(channels, default=0) > 3 or not _ends_properly(file)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    return digest.digest(), size, decode and load_image(source, name, intensity, 1, channels)[1]


def _ends_properly(file: BinaryIO) -> bool:
    file.seek(0)
    ending = _ENDINGS.get(sniff_format(file.read(HEADER_BYTES)) or "", b"")
    file.seek(-len(ending), io.SEEK_END)
    return file.read() == ending
