"""Unpacking a user's zip and tar files into the cache, once."""

import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from afield.data.names import part_within
from afield.data.readers.archives import ARCHIVE_SUFFIX, Allowance, members
from afield.data.readers.walk import is_litter
from afield.errors import cannot_write
from afield.home import cache_folder, private_cache_folder
from afield.seeds import derive_seed

_FOLDER = "unpacked"
_MAX_GIB = 256
_MAX_GROWTH = 50  # Beyond the first GiB. Images hardly compress; a zip bomb does.
_SHARD = re.compile(r"(?:(.*)[-_.])?\d+(?:-of-\d+)?\.(?:tar|tgz)")


def unpacked(archives: list[Path], start: Path | None = None) -> Path:
    """The folder that holds what these archives do. It is made again if one of them has changed.

    Each of several gets a subfolder, as it has below `start`; numbered tar shards share one.
    """
    paths = sorted(path.absolute() for path in archives)
    is_single = start is None and len(paths) == 1
    top = start.absolute() if start else Path(os.path.commonpath([p.parent for p in paths]))
    name = ARCHIVE_SUFFIX.sub("", paths[0].name) if is_single else top.resolve().name
    name = name.lstrip(".") or "all"
    try:
        states = [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        versions = private_cache_folder(_FOLDER) / f"{derive_seed(name, *map(str, paths)):016x}"
        version = versions / f"{derive_seed(str(states)):016x}"
        if not (version / name).is_dir():
            _remove_stale(versions)
            versions.mkdir(exist_ok=True)
            gib = min(_MAX_GIB, 1 + _MAX_GROWTH * sum(size for size, _ in states) // 2**30)
            with tempfile.TemporaryDirectory(prefix=".", dir=versions) as scratch:
                (folder := Path(scratch, name)).mkdir()
                _unpack(_subfolders(paths, top), folder, Allowance(gib))
                version.mkdir(exist_ok=True)
                if not (version / name).is_dir():  # Another process may have been faster.
                    with suppress(OSError):
                        folder.rename(version / name)
    except OSError as error:
        raise cannot_write(f"the files of {archives[0]} into {cache_folder()}", error) from error
    return version / name


def unpacked_folder() -> Path:
    """Where archives are unpacked. It may not exist."""
    return cache_folder() / _FOLDER


def _subfolders(paths: list[Path], top: Path) -> dict[Path, Path]:
    folders = {}
    for path in paths:
        name = ARCHIVE_SUFFIX.sub("", path.name)
        if shard := _SHARD.match(path.name):
            name = part.name.lower() if (part := part_within(shard[1] or "")) else shard[1] or ""
        folders[path] = path.parent.relative_to(top) / name.lstrip(".")
    return folders if len(set(folders.values())) > 1 else dict.fromkeys(paths, Path())


def _unpack(subfolders: dict[Path, Path], folder: Path, allowance: Allowance) -> None:
    for archive, subfolder in subfolders.items():
        for parts, read in members(archive, allowance):
            if any(map(is_litter, parts)):
                continue
            if parts[0] == subfolder.name and len(parts) > 1:  # As in cat.zip, made of cat/.
                parts = parts[1:]
            path = folder.joinpath(subfolder, *parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            while path.exists():  # Shards may each count their samples from 0.
                path = path.with_name(f"{archive.name.replace('.', '-')}~{path.name}")
            path.write_bytes(read())


def _remove_stale(versions: Path) -> None:
    """Delete earlier versions, and what a killed process left a day ago."""
    for each in versions.glob("*"):
        with suppress(OSError):
            age = time.time() - each.stat().st_mtime
            if age > (24 * 3600 if each.name.startswith(".") else 600):
                shutil.rmtree(each)
