"""The SHA-256 of an image's file."""

import hashlib
import os
from functools import lru_cache

from afield.data.images.read import open_binary
from afield.files import PathLike, file_state

_REMEMBERED_FROM = 2**26


def sha256_of(path: PathLike) -> bytes:
    """A slide takes seconds to hash, so a large file is hashed once while it stays unchanged."""
    status = os.stat(path)  # noqa: PTH116
    if status.st_size < _REMEMBERED_FROM:
        return _digest(path)
    return _remembered(os.fspath(path), file_state(status))


def _digest(path: PathLike) -> bytes:
    with open_binary(path) as file:
        return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]


@lru_cache(maxsize=2**16)
def _remembered(path: str, state: tuple[int, ...]) -> bytes:
    return _digest(path)
