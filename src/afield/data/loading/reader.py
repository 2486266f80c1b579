"""Reading the pixels of catalogued images, and caching those that are slow to decode."""

import logging
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image

from afield.config.sizes import ImageSize
from afield.data.catalogue import Catalogue
from afield.data.images.preprocess import Preprocessing, resize
from afield.data.images.read import UnreadableImageError
from afield.data.stores import FileStore
from afield.errors import AfieldError

log = logging.getLogger(__name__)
_SLOW_SECONDS = 0.005
_FRACTION_OF_FREE_DISK = 0.25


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
        return isinstance(self.catalogue.store, FileStore)

    def plain(self, index: int) -> np.ndarray:
        if not self.thread_safe:  # It may be a frame in memory, which is resized its own way.
            return self.preprocessing(self.catalogue.source(index), self.catalogue.name(index))
        return np.asarray(resize(self._read(index), self.preprocessing.size))

    def resized(self, index: int, size: ImageSize) -> tuple[np.ndarray, float]:
        """The image resized to `size`, and its width over its height before."""
        image = self._read(index)
        return np.asarray(resize(image, size)), image.width / image.height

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
        catalogue = self.catalogue
        return self._decoded.read(
            index, lambda: self.preprocessing.read(catalogue.source(index), catalogue.name(index))
        )


class DecodedImages:
    """A lossless cache of decoded images in an unnamed temporary file.

    It affects only speed, and the file is freed however the process ends.
    """

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._places: dict[int, tuple[int, tuple[int, int]]] = {}
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def read(self, index: int, decode: Callable[[], Image.Image]) -> Image.Image:
        """The RGB image that `decode` gives."""
        if index in self._places:
            return self._load(*self._places[index])
        began = time.thread_time()
        image = decode()
        if time.thread_time() - began >= _SLOW_SECONDS:
            self._keep(index, image)
        return image

    def close_to_new(self) -> None:
        self._room = 0

    def _load(self, offset: int, size: tuple[int, int]) -> Image.Image:
        assert self._file is not None
        with self._lock:
            self._file.seek(offset)
            pixels = self._file.read(3 * size[0] * size[1])
        return Image.frombytes("RGB", size, pixels)

    def _keep(self, index: int, image: Image.Image) -> None:
        if (length := 3 * image.width * image.height) > self._room:
            return
        pixels = image.tobytes()
        with self._lock, suppress(OSError):  # Without room for it, the image is decoded again.
            file = self._file or self._open()
            if index not in self._places and length <= self._room:
                self._room -= length
                offset = file.seek(0, 2)
                if file.write(pixels) == length:
                    self._places[index] = offset, image.size

    def _open(self) -> IO[bytes]:
        free = shutil.disk_usage(tempfile.gettempdir()).free
        self._room = min(self._room, int(_FRACTION_OF_FREE_DISK * free))
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        return self._file
