"""HTTP downloads that are resumable, checksummed and atomic."""

import hashlib
import http.client
import logging
import os
import re
import shutil
import socket
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from afield.data.images.formats import looks_like_html
from afield.errors import AfieldError, cannot_write, first_line
from afield.progress import Progress
from afield.version import __version__

logger = logging.getLogger(__name__)

MAX_DOWNLOAD_BYTES = 32 * 2**30
FIRST_PAUSE_SECONDS = 1.0
_TIMEOUT_SECONDS = 30
_MOST_FAILURES = 4
_BLOCK = 2**18
_PASSING_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504})


class _TransferError(Exception):
    """One attempt failed. `passing` says whether a retry may succeed."""

    def __init__(self, cause: str, *, passing: bool) -> None:
        super().__init__(cause)
        self.passing = passing


def fetch_file(
    url: str, target: Path, *, sha256: str | None = None, md5: str | None = None
) -> Path:
    """Download `url` to `target`, unless that is already there with the right checksum.

    A checksum may be the start of the hex digest. An interrupted download goes on where it
    stopped, in this call or a later one. Only attempts that bring nothing new count as failures.
    """
    partial = target.with_name(f".{target.name}.download")
    try:
        if _is_complete(target, sha256, md5):
            return target
        with exclusive(target.with_name(f".{target.name}.lock"), target):
            if not _is_complete(target, sha256, md5):
                _download(url, partial, target.name, sha256, md5)
                partial.replace(target)
    except _TransferError as error:
        raise AfieldError(f"Cannot download {url}: {error}.") from error
    except OSError as error:
        raise cannot_write(target, error) from error
    return target


@contextmanager
def exclusive(lock_file: Path, target: Path) -> Iterator[None]:
    """Hold an inter-process lock on `target`, waiting for it if necessary."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        logger.warning("Waiting for another process that is downloading %s.", target)
        held = lock.acquire()
    with held:
        yield


def checksum_fault(path: Path, sha256: str | None, md5: str | None) -> str | None:
    """How a file's checksum differs from the expected one, if it does."""
    for algorithm, expected in (("sha256", sha256), ("md5", md5)):
        if expected:
            with path.open("rb") as file:
                digest = hashlib.new(algorithm, usedforsecurity=False)
                while block := file.read(_BLOCK):
                    digest.update(block)
            if not digest.hexdigest().startswith(expected.lower()):
                return f"its {algorithm} checksum is {digest.hexdigest()}, not {expected}"
    return None


def _is_complete(target: Path, sha256: str | None, md5: str | None) -> bool:
    return target.is_file() and not checksum_fault(target, sha256, md5)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _download(url: str, partial: Path, title: str, sha256: str | None, md5: str | None) -> None:
    failures, furthest = 0, _size(partial)
    while True:
        try:
            resumed = _receive(url, partial, title)
            if fault := checksum_fault(partial, sha256, md5):
                partial.unlink()
                # The part from before may be of another file, so a fresh start can still succeed.
                raise _TransferError(f"{fault}, so it is damaged or has changed", passing=resumed)
            return
        except _TransferError as error:
            failures = 0 if _size(partial) > furthest else failures + 1
            furthest = max(furthest, _size(partial))
            if not error.passing or failures >= _MOST_FAILURES:
                raise
            logger.warning("Downloading %s: %s. Trying again.", title, error)
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** max(failures - 1, 0))


def _receive(url: str, partial: Path, title: str) -> bool:
    """Complete `partial` in one request. Returns whether it kept bytes from before."""
    have = _size(partial)
    headers = {"User-Agent": f"afield/{__version__}"}
    if have:
        headers["Range"] = f"bytes={have}-"
    with _network_errors(partial):
        request = urllib.request.Request(url, headers=headers)
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    with response:
        if response.status != 206:
            have = 0
        elif not re.match(rf"bytes {have}-", response.headers.get("Content-Range", "")):
            partial.unlink(missing_ok=True)
            raise _TransferError("the server sent another part than was asked for", passing=True)
        length = response.headers.get("Content-Length", "")
        total = have + int(length) if length.isdecimal() else None
        _check_room(partial, total or 0, have)
        with _network_errors(partial):
            block = response.read1(_BLOCK)
        if not have and looks_like_html(block):
            raise _TransferError(
                "the server sent a web page in place of the file, as it does when a quota is "
                "used up, a link has expired or the network wants a login",
                passing=False,
            )
        with (
            partial.open("ab" if have else "wb") as file,
            Progress(in_bytes=True).task(f"Downloading {title}", total, have) as advance,
        ):
            while block:
                advance(file.write(block))
                if file.tell() > MAX_DOWNLOAD_BYTES:
                    _check_room(partial, file.tell(), file.tell())
                with _network_errors(partial):
                    block = response.read1(_BLOCK)
            file.flush()
            os.fsync(file.fileno())
    if total is not None and _size(partial) < total:
        raise _TransferError("the connection closed early", passing=True)
    return have > 0


def _check_room(partial: Path, total: int, have: int) -> None:
    if total > MAX_DOWNLOAD_BYTES:
        partial.unlink(missing_ok=True)
        limit = MAX_DOWNLOAD_BYTES / 2**30
        raise _TransferError(f"it is larger than the limit of {limit:g} GiB", passing=False)
    if total - have > shutil.disk_usage(partial.parent).free:
        raise _TransferError(
            f"its {total / 1e9:.1f} GB do not fit into {partial.parent}; free some space",
            passing=False,
        )


@contextmanager
def _network_errors(partial: Path) -> Iterator[None]:
    try:
        yield
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == 416:  # What we have is as long as the file, or longer.
            partial.unlink(missing_ok=True)
        passing = error.code == 416 or error.code in _PASSING_STATUSES
        cause = f"the server responded with {error.code} {error.reason}"
        raise _TransferError(cause, passing=passing) from error
    except (OSError, http.client.HTTPException, ValueError) as error:
        reason = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(reason, socket.gaierror):
            cause = "the host's name cannot be resolved; check the network connection"
            raise _TransferError(cause, passing=False) from error
        cause = getattr(reason, "strerror", None) or first_line(Exception(reason))
        broke_off = ConnectionError | TimeoutError | ssl.SSLEOFError | http.client.HTTPException
        passing = isinstance(reason, broke_off) and not isinstance(reason, ConnectionRefusedError)
        raise _TransferError(cause, passing=passing) from error
