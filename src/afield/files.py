"""Reading text as people save it, and writing files so that a crash leaves no half of one."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from afield.errors import AfieldError, cannot_write

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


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
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def text_to_replace(output: Path) -> str:
    """The start of the text at a user's `output`, if any. An image or a model there is refused."""
    if output.is_dir():
        raise AfieldError(f"--output {output} is a folder. Name a file.")
    head = b""
    with suppress(OSError):
        if output.is_file():
            with output.open("rb") as file:
                head = file.read(4096)
    if b"\0" in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise AfieldError(f"--output {output} exists and is no text file. Name another file.")
    return decode_text(head)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(path: Path, document: Any, indent: int | None = 2) -> None:
    """Write JSON atomically."""
    write_text(path, json.dumps(document, indent=indent, ensure_ascii=False) + "\n")


def decode_text(raw: bytes) -> str:
    """Decode UTF-8 or UTF-16, with a byte-order mark or without, or else Windows-1252."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    head = raw[:400]
    if head.count(0) > len(head) // 4:
        little_endian = head[1::2].count(0) > head[::2].count(0)
        return raw.decode("utf-16-le" if little_endian else "utf-16-be", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def read_text(path: Path, max_bytes: int) -> str:
    """Read a text file in any common encoding, refusing one larger than `max_bytes`."""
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
    return decode_text(raw)


def read_json_object(path: Path, max_bytes: int = 64 * 2**20) -> dict[str, Any]:
    """Read a JSON file that holds one object."""
    try:
        document = json.loads(read_text(path, max_bytes))
    except (ValueError, RecursionError) as error:
        raise AfieldError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict):
        raise AfieldError(f"{path} should hold a JSON object, not a {type(document).__name__}.")
    return document
