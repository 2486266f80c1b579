"""Reading the files in an archive one at a time, within limits."""

import lzma
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from afield.data.images.formats import HEADER_BYTES, has_image_suffix, looks_like_html, sniff_format
from afield.data.readers.manifests.parquet import PARQUET_START, class_names, open_parquet
from afield.errors import AfieldError, first_line
from afield.files import detect_encoding
from afield.progress import Progress

MAX_MEMBERS = 2_000_000
MAX_MEMBER_BYTES = 256 * 2**20

ARCHIVE_SUFFIX = re.compile(r"\.(zip|tm|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)

_UTF_8_FLAG = 0x800
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)
_UNSUPPORTED = (RuntimeError, ValueError, MemoryError)  # A password, a method, a false header.


def is_archive(name: str) -> bool:
    """Whether a file has the name of a zip or tar file. Teachable Machine's projects are zips."""
    return bool(ARCHIVE_SUFFIX.search(name))


class Member(NamedTuple):
    """A regular file in an archive. `read` works until the next member is asked for."""

    parts: tuple[str, ...]
    read: Callable[[], bytes]


class Allowance:
    """A running total of unpacked files and bytes, which raises past the limits."""

    def __init__(self, max_gib: float) -> None:
        self.max_gib = max_gib
        self.size = self.members = 0

    def spend(self, archive: Path, size: int) -> None:
        """Count one more member."""
        self.size += size
        self.members += 1
        if size > MAX_MEMBER_BYTES:
            limit = f"{MAX_MEMBER_BYTES // 2**20} MiB for one file"
        elif self.size > self.max_gib * 2**30:
            limit = f"{self.max_gib:g} GiB for this data"
        elif self.members > MAX_MEMBERS:
            limit = f"{MAX_MEMBERS:,} files"
        else:
            return
        raise AfieldError(
            f"{archive} unpacks to more than the limit of {limit}. Check that it is the right file."
        )


def members(archive: Path, allowance: Allowance) -> Iterator[Member]:
    """The files in a zip, tar or Parquet file. Links and devices are skipped."""
    with _damage_as_error(archive), archive.open("rb") as file:
        start = file.read(HEADER_BYTES)
        file.seek(0)
        if looks_like_html(start):
            raise AfieldError(
                f"{archive} is a web page (HTML), not an archive: its download failed. "
                "Download it again in a browser."
            )
        read = _zip_members if start.startswith(b"PK") else _tar_members
        if start.startswith(PARQUET_START):
            read = _parquet_members
        with Progress().task(f"Unpacking {archive.name}", None) as advance:
            for name, read_member in read(archive, file, allowance):
                yield Member(_safe_parts(archive, name), _damage_as_error(archive)(read_member))
                advance(1)


Listed = Iterator[tuple[str, Callable[[], bytes]]]


@contextmanager
def _damage_as_error(archive: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE + _UNSUPPORTED as error:
        raise AfieldError(
            f"Cannot unpack {archive}: {first_line(error).rstrip(':')}. "
            "It must be a whole zip, tar or Parquet file; download it again."
        ) from error


def _safe_parts(archive: Path, name: str) -> tuple[str, ...]:
    parts = tuple(part for part in re.split(r"[/\\]", name) if part not in ("", "."))
    has_drive = any(re.match(r"[A-Za-z]:", part) for part in parts)
    if not parts or ".." in parts or name.startswith(("/", "\\")) or has_drive or "\0" in name:
        raise AfieldError(
            f"{archive} holds {name!r}, which points outside the folder. "
            "Nothing was kept; get the archive from its publisher."
        )
    return parts


def _zip_members(archive: Path, file: IO[bytes], allowance: Allowance) -> Listed:
    def read(info: zipfile.ZipInfo) -> bytes:
        with opened.open(info) as member:
            return member.read(info.file_size + 1)

    with zipfile.ZipFile(file) as opened:
        for info in opened.infolist():
            allowance.spend(archive, info.file_size)
        # macOS writes names in UTF-8 without the flag that says so.
        plain = [info.filename for info in opened.infolist() if not info.flag_bits & _UTF_8_FLAG]
        is_utf8 = detect_encoding("\n".join(plain).encode("cp437", "replace")) == "utf-8"
        for info in opened.infolist():
            name = info.filename
            if is_utf8 and not info.flag_bits & _UTF_8_FLAG:
                name = name.encode("cp437", "replace").decode(errors="replace")
            if not info.is_dir() and not stat.S_ISLNK(info.external_attr >> 16):
                yield name, partial(read, info)


def _tar_members(archive: Path, file: IO[bytes], allowance: Allowance) -> Listed:
    with tarfile.open(fileobj=file) as opened:
        for info in opened:
            allowance.spend(archive, info.size)
            if info.isfile() and (member := opened.extractfile(info)):
                yield info.name, member.read
        # A compressed stream is compared with its own checksum only at its very end.
        while opened.fileobj and (padding := opened.fileobj.read(2**20)):
            allowance.spend(archive, len(padding))


def _parquet_members(archive: Path, file: IO[bytes], allowance: Allowance) -> Listed:
    """The rows of a Hugging Face image data set, as files `domain/class/name`."""
    columns = ["domain", "label", "image"]
    with open_parquet(archive) as table:
        schema = table.schema_arrow
        if not set(columns) <= set(schema.names) or not schema.field("image").type.num_fields:
            raise AfieldError(f"{archive} lacks the columns image, domain and label of a mirror.")
        names = class_names(schema)
        batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            content = row["image"] and row["image"].get("bytes")
            if not content:
                raise AfieldError(f"{archive}: row {number + 1} has no image. Download it again.")
            allowance.spend(archive, len(content))
            name = re.split(r"[/\\]", row["image"].get("path") or "")[-1]
            if not has_image_suffix(name):
                name = f"{allowance.members:06d}.{(sniff_format(content) or 'jpg').lower()}"
            domain, label = (names.get(key, {}).get(row[key], row[key]) for key in columns[:2])
            yield f"{domain}/{label}/{name}", partial(bytes, content)
