"""Finding the images below a folder."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from afield.data.images.formats import (
    HEADER_BYTES,
    LOOKALIKE_SUFFIXES,
    has_image_suffix,
    sniff_format,
)
from afield.data.problems import Problem
from afield.data.readers.other_formats import commonest_refusal
from afield.files import PathLike

logger = logging.getLogger(__name__)

Parts = tuple[str, ...]
Report = Callable[[Problem], None]

_LITTER = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
    | {"lost+found", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "dicomdir"}
)


class _Level(NamedTuple):
    """A folder that the walk is in."""

    folder: Parts
    real: Path
    entries: Iterator[os.DirEntry[str]]
    # Where links have led since the outermost link. Each such folder is entered once, because
    # folders that all link to each other have factorially many paths without a loop.
    linked: set[Path]


def is_litter(name: str) -> bool:
    """Whether an operating system or a tool left this file or folder."""
    return name.startswith(".") or name.lower() in _LITTER


def find_images(paths: Iterable[PathLike]) -> Iterator[Path]:
    """The images below each folder, in order of name. Anything but a folder is yielded as is."""
    for path in map(Path, paths):
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on some bad names)
            yield path
            continue
        others, has_images = [], False
        for folder, name, is_image in walk(path, lambda found: logger.warning("%s", found.message)):
            if is_image:
                has_images = True
                yield path.joinpath(*folder, name)
            elif not has_images:
                others.append(name)
        if not has_images and (cause := commonest_refusal(others)):
            logger.warning("%s has no images. %s", path, cause)


def example_image(root: Path) -> str | None:
    """The path from `root` of an image below it, for a message."""
    files = islice(walk(root, lambda _: None, sniff=False), 100_000)
    return next(("/".join((*folder, name)) for folder, name, is_image in files if is_image), None)


def walk(root: Path, report: Report, *, sniff: bool = True) -> Iterator[tuple[Parts, str, bool]]:
    """Yield (folder, file name, whether it is an image) below `root`, except system files.

    Each folder is announced once, with an empty file name. Links are followed unless they loop.
    Without `sniff`, no file is opened, and only its name makes it an image.
    """
    stack = [_Level((), root.resolve(), _entries(os.fspath(root), report), set())]
    while stack:
        folder, real_folder, entries, linked = stack[-1]
        for entry in entries:
            if not _is_folder(entry):
                is_image = has_image_suffix(entry.name) or (sniff and _is_image(entry, report))
                yield folder, entry.name, is_image
                continue
            real, linked_below = real_folder / entry.name, linked
            if entry.is_symlink():
                real = real.resolve()
                if real in linked or any(level.real.is_relative_to(real) for level in stack):
                    continue
                linked_below = linked or set()
                linked_below.add(real)
            below = (*folder, entry.name)
            stack.append(_Level(below, real, _entries(entry.path, report), linked_below))
            yield below, "", False
            break
        else:
            stack.pop()


def _entries(folder: str, report: Report) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not is_litter(entry.name)]
    except OSError as error:
        message = f"Cannot list {folder}: {error.strerror}. It is skipped; check its permissions."
        report(Problem("unreadable_folder", folder, message))
        return
    # Popping frees each entry, and the file status that it caches, as soon as it is used.
    entries.sort(key=lambda entry: entry.name, reverse=True)
    while entries:
        yield entries.pop()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


def _is_image(entry: os.DirEntry[str], report: Report) -> bool:
    path = Path(entry.path)
    if path.suffix[1:].lower() in LOOKALIKE_SUFFIXES:
        return False
    try:
        entry.stat()
        if not entry.is_file():
            return False
        with path.open("rb") as file:
            return sniff_format(file.read(HEADER_BYTES)) is not None
    except OSError as error:
        if entry.is_symlink():
            message = f"The link {path} is broken: {error.strerror}. Fix or delete it."
            report(Problem("broken_link", entry.path, message))
        return False
