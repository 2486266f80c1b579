"""The feature cache: a backbone's outputs on disk, shared by folds, runs and processes."""

import hashlib
import json
import logging
import math
import os
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from afield.errors import AfieldError, cannot_write
from afield.home import cache_folder, private_cache_folder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LIMIT_VARIABLE = "AFIELD_FEATURE_CACHE_GB"
_DEFAULT_GB = 2
_LOCK_SECONDS, _PAUSE_SECONDS = 5, 3600
_paused_until: dict[Path, float] = {}
# After one of these the file is sound, and only cannot be used just now.
_PASSING = ("BUSY", "LOCKED", "FULL", "READONLY", "CANTOPEN", "IOERR", "PERM", "NOMEM")


def cache_file() -> Path:
    return cache_folder() / f"features-{FORMAT_VERSION}.sqlite"


def cache_limit() -> int:
    """The cache's size limit in bytes. 0 turns it off."""
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GB
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise AfieldError(f"{LIMIT_VARIABLE} must be a number of gigabytes, 0 or more, not '{text}'.")


def clear_cache() -> None:
    """Delete the cached features. It is safe while runs are going: they compute them again."""
    try:
        for suffix in ("", "-journal"):
            Path(f"{cache_file()}{suffix}").unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(cache_file(), error) from error


@dataclass(frozen=True)
class FeatureCache:
    """The features of one `model`: a digest of all but the input that decides them.

    Any failure, from a full disk to a damaged file, is a cache miss.
    """

    model: str
    limit: int

    def key(self, pixels: np.ndarray, batch_size: int) -> bytes:
        """The batch size is in the key because kernels, and so the last bits, depend on it."""
        header = json.dumps([self.model, batch_size, pixels.shape]).encode()
        return hashlib.sha256(header + pixels.tobytes()).digest()

    def get(self, keys: Iterable[bytes]) -> dict[bytes, np.ndarray]:
        found = {}
        with suppress(sqlite3.Error, OSError, ValueError), _database() as database:
            for key in keys:
                query = "SELECT value, checksum FROM features WHERE key = ?"
                value, checksum = database.execute(query, [key]).fetchone() or (None, None)
                if isinstance(value, bytes) and zlib.crc32(key + value) == checksum:
                    found[key] = np.frombuffer(value, "<f4")
        return found

    def put(self, features: Mapping[bytes, np.ndarray]) -> None:
        """Store features, and evict the oldest entries while the cache is over its limit."""
        values = {key: row.astype("<f4").tobytes() for key, row in features.items()}
        rows = [(key, value, zlib.crc32(key + value)) for key, value in values.items()]
        with suppress(sqlite3.Error, OSError, ValueError), _database() as database:
            database.executemany("REPLACE INTO features VALUES (?, ?, ?)", rows)
            used = (
                "SELECT (page_count - freelist_count) * page_size "
                "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
            )
            oldest = "SELECT rowid FROM features ORDER BY rowid LIMIT 16"
            while database.execute(used).fetchone()[0] > self.limit:
                if not database.execute(f"DELETE FROM features WHERE rowid IN ({oldest})").rowcount:
                    break


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    """One transaction. A damaged file is deleted, so that the next one starts afresh."""
    if time.monotonic() < _paused_until.get(cache_file(), 0):
        raise TimeoutError
    private_cache_folder()
    with suppress(FileExistsError):  # Closing a file that is open elsewhere would drop its locks.
        cache_file().touch(0o600, exist_ok=False)
    cache_file().chmod(0o600)  # SQLite gives its journal the same permissions.
    try:
        with closing(sqlite3.connect(cache_file(), _LOCK_SECONDS)) as database, database:
            # The journal covers a killed process, and the checksums a loss of power.
            database.execute("PRAGMA synchronous = OFF")
            if not database.execute("PRAGMA page_count").fetchone()[0]:
                database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("CREATE TABLE IF NOT EXISTS features (key UNIQUE, value, checksum)")
            yield database
    except (sqlite3.Error, ValueError) as error:
        cause = getattr(error, "sqlite_errorname", "")
        if "BUSY" in cause:  # Or each batch would wait, for as long as a suspended process lives.
            _paused_until[cache_file()] = time.monotonic() + _PAUSE_SECONDS
            log.warning("Another process has locked %s. Continuing without it.", cache_file())
        if not any(name in cause for name in _PASSING):
            with suppress(AfieldError):
                clear_cache()
        raise
