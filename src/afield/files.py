"""Reading text files, and writing files atomically."""

import codecs
import hashlib
import json
import logging
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from afield.errors import AfieldError, cannot_write

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"

_HOST = hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:8]
_LARGE_FOLDER = 200
_partials_of_large_folders: dict[Path, list[str]] = {}
_ON_WINDOWS = os.name == "nt"
_PAUSES = (0.05, 0.2, 1, 2, 4, 8, 15)

# Given every encoding, chardet takes a short table's "Größe" for Icelandic.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = (*_UNICODE, "cp1252", "cp1251", "cp932", "gb18030")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has ended without an error.

    A link is followed. A pipe or a device cannot be replaced, so it is yielded itself.
    """
    if os.path.exists(path) and not path.is_file() and not path.is_dir():  # noqa: PTH110
        yield path
        return
    if os.path.islink(path):  # noqa: PTH114 (Path's raise where a folder may not be searched)
        path = Path(os.path.realpath(path))
    partial = path.with_name(f"{_partial_prefix(path)}{_HOST}-{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path)
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        _replace(partial, path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _partial_prefix(path: Path) -> str:
    """Cut short, so that the longest name that a file can have still has a temporary one."""
    name = os.fsencode(path.name)
    return f".{path.name if len(name) <= 200 else hashlib.sha256(name).hexdigest()}."


def _remove_abandoned(path: Path) -> None:
    """Delete what killed writers of `path` left. Another machine's gets a day to prove dead."""
    folder = path.parent.absolute()
    with suppress(OSError):
        if (partials := _partials_of_large_folders.get(folder)) is None:
            names = os.listdir(folder)  # noqa: PTH208 (it makes no object for each name)
            partials = [name for name in names if name.endswith(PARTIAL_SUFFIX)]
            if len(names) > _LARGE_FOLDER:  # Listing it for each file would take quadratic time.
                _partials_of_large_folders[folder] = partials
        writer = re.compile(rf"{re.escape(_partial_prefix(path))}(?:(\w+)-)?(\d{{1,9}})\.partial")
        for found in filter(None, map(writer.fullmatch, partials)):
            is_old = time.time() - (folder / found[0]).stat().st_mtime > 24 * 3600
            if is_old or (found[1] in (None, _HOST) and _has_ended(int(found[2]))):
                (folder / found[0]).unlink()


def _has_ended(process: int) -> bool:
    if _ON_WINDOWS:  # Any signal would stop it there, but a file in use cannot be deleted.
        return True
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while a reader, such as a virus scanner, has either file open."""
    for pause in _PAUSES if _ON_WINDOWS else ():
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(pause)
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(path: Path, document: Any, indent: int | None = 2) -> None:
    """Write JSON atomically."""
    write_text(path, json.dumps(document, indent=indent, ensure_ascii=False) + "\n")


def detect_encoding(raw: bytes) -> str:
    """The encoding of a text file that a user saved, according to chardet."""
    import chardet

    found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)
    return found["encoding"] or "utf-8"


def is_unicode(encoding: str) -> bool:
    """Whether a detected encoding is ASCII or Unicode. Any other is only a guess."""
    return codecs.lookup(encoding).name in _UNICODE


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Read a file of at most `max_bytes`."""
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            raw = b"" if too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise AfieldError(f"Cannot read {path}: {error.strerror or error}.") from error
    if too_large or len(raw) > max_bytes:
        raise AfieldError(
            f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB for such a file. "
            "Check that it is the file you meant."
        )
    return raw


def decode(path: Path, raw: bytes, encoding: str) -> str:
    """A file's text. Undecodable bytes become lone surrogates, and spoil only their own value."""
    try:
        return raw.decode(encoding, "surrogateescape")
    except UnicodeError as error:
        raise AfieldError(f"{path} is not valid {encoding}: {error}. Save it as UTF-8.") from error


def read_text(path: Path, max_bytes: int, encoding: str | None = "utf-8-sig") -> str:
    """Read a text file of at most `max_bytes`. With `encoding=None` it is detected."""
    raw = read_bytes(path, max_bytes)
    taken = encoding or detect_encoding(raw)
    if not encoding and not is_unicode(taken):
        log.warning(f"{path} is not Unicode, and is read as {taken}. Save it as UTF-8.")
    return decode(path, raw, taken)


def file_state(status: os.stat_result) -> tuple[int, ...]:
    """What changes whenever a file is written to or replaced."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_json_object(path: Path, max_bytes: int = 64 * 2**20) -> dict[str, Any]:
    """Read a JSON file that holds one object."""
    try:
        document = json.loads(read_text(path, max_bytes))
    except (ValueError, RecursionError) as error:
        raise AfieldError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict):
        raise AfieldError(f"{path} should hold a JSON object, not a {type(document).__name__}.")
    return document
