"""Decoding batches on threads: Pillow releases the GIL, and threads share the catalogue."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from afield.data.catalogue import Catalogue
from afield.data.images.cache import DecodedImages
from afield.data.images.intensity import DEFAULT_INTENSITY
from afield.data.images.read import UnreadableImageError, read_image
from afield.data.loading.augment import AugmentSettings, augment, reachable_box, resize
from afield.data.stores import DatasetStore
from afield.errors import AfieldError

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Preprocessing:
    """From anything that `read_image` takes to size × size × 3 bytes."""

    size: int
    intensity: str = DEFAULT_INTENSITY

    def __call__(self, source: Any) -> np.ndarray:
        image = read_image(source, intensity=self.intensity, min_size=self.decode_size)
        return np.asarray(resize(image, self.size))

    @property
    def decode_size(self) -> int:
        """Large photos may be decoded this small, which leaves room for a crop."""
        return 2 * self.size


class CatalogueReader:
    """Pixels of catalogued images. It keeps count of those that prove unreadable only now."""

    def __init__(
        self,
        catalogue: Catalogue,
        preprocessing: Preprocessing,
        max_unreadable: float,
        cache_gb: float = 0,
    ) -> None:
        self.catalogue, self.preprocessing = catalogue, preprocessing
        self.max_unreadable = max_unreadable
        self.unreadable: set[str] = set()
        # A user's data set may give another image each time.
        self._decoded = DecodedImages(int(cache_gb * 1e9) if self.thread_safe else 0)

    @property
    def thread_safe(self) -> bool:
        """Nothing is known of a user's data set, so it is read from one thread."""
        return not isinstance(self.catalogue.store, DatasetStore)

    def plain(self, index: int) -> np.ndarray:
        return np.asarray(resize(self._read(index), self.preprocessing.size))

    def augmented(
        self, index: int, settings: AugmentSettings, rng: np.random.Generator
    ) -> np.ndarray:
        return np.asarray(augment(self._read(index), self.preprocessing.size, settings, rng))

    def squeezed(
        self, index: int, side: int, min_area: float
    ) -> tuple[np.ndarray, tuple[int, int]]:
        """The part of the image that crops come from, as a square, and the image's decoded size."""
        image = self._read(index)
        part = image.crop(reachable_box(*image.size, min_area))
        return np.asarray(resize(part, side)), image.size

    def skip(self, index: int, error: UnreadableImageError) -> None:
        """Name an unreadable image once, and stop if there are too many."""
        name = self.catalogue.name(index)
        if name not in self.unreadable:
            self.unreadable.add(name)
            log.warning("%s It is skipped.", error)
        if len(self.unreadable) > self.max_unreadable * len(self.catalogue):
            raise AfieldError(
                f"{len(self.unreadable):,} images have proved unreadable, more than the "
                f"{100 * self.max_unreadable:g}% that data.max_unreadable allows. {error} "
                "`afield check` lists them all; replace or remove them."
            )

    def stop_keeping(self) -> None:
        """For images that will be read only once."""
        self._decoded.close_to_new()

    def _read(self, index: int) -> Image.Image:
        intensity, size = self.preprocessing.intensity, self.preprocessing.decode_size
        return self._decoded.read(
            index, lambda: self.catalogue.read(index, intensity=intensity, min_size=size)
        )


def or_error(decode: Callable[[Item], Result]) -> Callable[[Item], Result | UnreadableImageError]:
    """`decode`, but returning the error of an unreadable image, so that the rest go on."""

    def attempt(item: Item) -> Result | UnreadableImageError:
        try:
            return decode(item)
        except UnreadableImageError as error:
            return error

    return attempt


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(8, usable or 1)


def map_batches(
    function: Callable[[Item], Result],
    batches: Iterable[Sequence[Item]],
    threads: int,
    ahead: int = 0,
) -> Iterator[tuple[Sequence[Item], list[Result]]]:
    """Each batch with its results, in order, while `ahead` later batches are being worked on."""
    if threads <= 1 and not (threads and ahead):
        for batch in batches:
            yield batch, [function(item) for item in batch]
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="afield-decode")
    started: deque[tuple[Sequence[Item], Iterator[Result]]] = deque()
    try:
        for batch in batches:
            started.append((batch, pool.map(function, batch)))
            if len(started) > ahead:
                oldest, results = started.popleft()
                yield oldest, list(results)
        for oldest, results in started:
            yield oldest, list(results)
    finally:
        pool.shutdown(cancel_futures=True)
