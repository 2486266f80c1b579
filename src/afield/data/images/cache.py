"""A temporary file of decoded images, for those that are slow to decode."""

import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from PIL import Image

_SLOW_SECONDS = 0.005
_SHARE_OF_FREE_DISK = 0.25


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
        self._room = min(self._room, int(_SHARE_OF_FREE_DISK * free))
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        return self._file
