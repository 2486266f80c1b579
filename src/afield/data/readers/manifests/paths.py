"""Finding the files that a manifest's cells mean."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from posixpath import dirname
from typing import NamedTuple
from urllib.parse import unquote

from afield.data.images.formats import has_image_suffix
from afield.data.names import Part, folded, part_within
from afield.data.problems import Problem
from afield.data.readers.layouts import is_arrangement
from afield.data.readers.manifests.table import MAX_ROWS, Source, row_error
from afield.data.readers.masks import is_named_as_mask
from afield.data.readers.patterns import selector
from afield.data.readers.walk import Parts, example_image, walk
from afield.data.settings import DataSettings
from afield.errors import AfieldError, listing

_IDLE_STEPS = re.compile(r"^(?:\./+)+|(?<=[^/]/)(?:\.?/)+")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9]+://")
_ABSOLUTE = re.compile(r"/|[a-zA-Z]:/")
_SERVED = re.compile(r"[a-zA-Z][a-zA-Z0-9]+:/|/data/(upload/|local-files/|.*\?d=)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts it before a file's name.
_FOLDER_OF_TABLES = re.compile(r"annotations?|labels?|meta(data)?|splits?|lists?", re.IGNORECASE)
# Up to this fraction of missing files is not searched for: they may have been removed on purpose.
_MOST_MISSING = 0.05
_SAMPLE = 2000


class Located(NamedTuple):
    """Per row, a path from `root` with forward slashes. `searched` if they are not as typed."""

    root: Path
    keys: list[str]
    searched: bool = False
    problems: tuple[Problem, ...] = ()


class Wanted(NamedTuple):
    """Per row: the path as typed, its row's number, and its part, which decides between equals."""

    paths: Sequence[str]
    numbers: Sequence[int]
    parts: Sequence[Part]


def locate(source: Source, wanted: Wanted, root: Path, settings: DataSettings) -> Located:
    """The files as typed or, where many are not there, the one below `root` that fits each."""
    if settings.root:
        root = Path(settings.root).expanduser()
    roots = [root]
    if not settings.root and _FOLDER_OF_TABLES.fullmatch(root.absolute().name):
        roots.append(root.parent if root.name else Path(".."))
    for each in roots:
        if located := _locate_below(source, wanted, each, settings):
            return located
    raise _none_found(source, wanted, root, settings)


def _locate_below(
    source: Source, wanted: Wanted, root: Path, settings: DataSettings
) -> Located | None:
    keys = [_key(typed, root) for typed in wanted.paths]
    sample = keys[:: len(keys) // _SAMPLE + 1]
    if sum(not _is_file(root, key) for key in sample) <= _MOST_MISSING / 2 * len(sample):
        missing = []
    else:
        missing = [row for row, key in enumerate(keys) if not _is_file(root, key)]
    urls = [row for row, key in enumerate(wanted.paths) if _URL.match(key)]
    if len(missing) <= _MOST_MISSING * len(keys) and not urls:
        return Located(root, keys)
    missing = sorted({*missing, *urls})
    fits = _search(source, wanted, keys, missing, root, settings)
    if not fits and len(missing) == len(keys):
        return None
    lost = [row for row in urls if row not in fits]
    if lost and (len(lost) > _MOST_MISSING * len(keys) or len(lost) == len(urls)):
        raise _url_error(source, wanted, lost[0], root)
    problems: list[Problem] = []
    for row, fit in fits.items():
        if fit.is_moved and not problems:
            message = (
                f"{source} lists {wanted.paths[row]}, which is not there, so {root / fit.key} is "
                "read in its place, and likewise for other rows. If that is wrong, set data.root."
            )
            problems.append(Problem("relocated", str(source), message))
        keys[row] = fit.key
    return Located(root, keys, bool(fits), tuple(problems))


class _Fit(NamedTuple):
    key: str
    depth: int  # How many folders, from the end, the typed path and the file's have in common.
    is_whole: bool  # The file's path ends with all of the typed one.
    is_loose: bool  # Neither path ends with the other.
    is_moved: bool  # The typed path names another folder than the file's, or another place.


class _Judge:
    """Decides whether a file with the right name may be the one that a typed path means."""

    def __init__(self, root: Path, has_present: bool) -> None:
        self._root = Path(os.path.abspath(root)).as_posix()  # noqa: PTH100 (links are not followed)
        self._above, self._has_present = _steps(self._root), has_present
        self._is_folder = cache(os.path.isdir)

    def __call__(self, key: str, folders: list[str], file: Parts, depth: int) -> tuple[_Fit, bool]:
        """The fit, and whether the file is so likely to be another image that it is refused."""
        is_whole = depth == len(folders)
        is_loose = not is_whole and depth < len(file) - 1
        fit = _Fit("/".join(file), depth, is_whole, is_loose, is_moved=False)
        if is_whole or _SERVED.match(key):
            is_deeper = is_whole and self._has_present and has_image_suffix(key)
            return fit._replace(is_moved=is_deeper), False
        # The folders at which the two paths, read from their ends, first differ.
        typed, found = folders[-depth - 1], ["", *self._above, *map(folded, file)][-depth - 2]
        if typed == found:
            return fit, False
        # A path within this folder, or into one that exists, is not just another machine's.
        is_here = key.startswith(f"{self._root}/")
        is_here |= key.startswith("/") and len(folders) > 1 and self._is_folder(dirname(key))
        names_root = not _ABSOLUTE.match(key) or self._above[-1] in folders
        is_sibling = is_loose and names_root and not is_arrangement(found)
        return fit._replace(is_moved=True), is_here or is_sibling


def _search(
    source: Source,
    wanted: Wanted,
    keys: list[str],
    missing: list[int],
    root: Path,
    settings: DataSettings,
) -> dict[int, _Fit]:
    steps = {row: _steps(keys[row]) for row in missing}
    index = _FileIndex(root, {name for each in steps.values() for name in _names(each)}, settings)
    fits, unclear = {}, None
    has_present = len(missing) < len(keys)
    judge = _Judge(root, has_present)
    for row, (*folders, _) in steps.items():
        files, depth = index.nearest(steps[row], wanted.parts[row])
        if len(files) == 1:
            fit, is_doubtful = judge(keys[row], folders, files[0], depth)
            if is_doubtful and not settings.root:
                unclear = unclear or _namesake(source, wanted, row, root / fit.key, root)
            elif not (fit.is_loose and has_present):
                fits[row] = fit
        elif files and depth == len(folders):
            raise _several_fit(source, wanted, row, files)
        elif files:
            unclear = unclear or _several_fit(source, wanted, row, files)
    if unclear and not fits and not has_present:
        raise unclear
    return _uncontested(fits, keys, set(missing))


def _uncontested(fits: dict[int, _Fit], keys: list[str], missing: set[int]) -> dict[int, _Fit]:
    """Without the partial fits to a file that another typed path fits as well."""
    present = {key for row, key in enumerate(keys) if row not in missing}
    claims: dict[str, dict[str, int]] = defaultdict(dict)
    for row, fit in fits.items():
        claims[fit.key][keys[row]] = fit.depth
    depths = {key: sorted(typed.values())[-2:] for key, typed in claims.items() if len(typed) > 1}

    def stands(fit: _Fit) -> bool:
        second, best = depths.get(fit.key, (-1, fit.depth))
        return fit.is_whole or (fit.key not in present and second < best == fit.depth)

    return {row: fit for row, fit in fits.items() if stands(fit)}


class _FileIndex:
    """The files below a folder that have wanted names, with or without their extension."""

    def __init__(self, root: Path, names: set[str], settings: DataSettings) -> None:
        self._is_selected = selector(settings)
        # By the end of a path, backwards: the files that have it, and the same by the next folder.
        self._files: dict[Parts, list[Parts]] = defaultdict(list)
        self._divided: set[Parts] = set()
        self._chosen: dict[tuple[Parts, Part], list[Parts]] = {}
        for folder, name, _ in islice(walk(root, lambda _: None, sniff=False), 2 * MAX_ROWS):
            whole = folded(name)
            stem = whole.rpartition(".")[0] if has_image_suffix(name) else whole
            for each in {whole, stem} & names if name else ():
                self._files[each,].append((*folder, name))

    def nearest(self, steps: list[str], part: Part) -> tuple[list[Parts], int]:
        """The files whose paths have the longest end in common with `steps`, and its folders."""
        end: Parts | None = next(
            ((name,) for name in _names(steps) if (name,) in self._files), None
        )
        if end is None:
            return [], 0
        for folder in reversed(steps[:-1]):
            self._divide(end)
            if (*end, folder) not in self._files:
                break
            end = (*end, folder)
        files, depth = self._files[end], len(end) - 1
        if len(files) > 1:
            if (end, part) not in self._chosen:
                self._chosen[end, part] = self._narrowed(files, depth, part)
            files = self._chosen[end, part]
        return files, depth

    def _divide(self, end: Parts) -> None:
        if end not in self._divided:
            self._divided.add(end)
            for file in self._files[end]:
                if len(file) > len(end):
                    self._files[*end, folded(file[-1 - len(end)])].append(file)

    def _narrowed(self, files: list[Parts], depth: int, part: Part) -> list[Parts]:
        for test in (
            lambda file: self._is_selected("/".join(file)),
            lambda file: depth and len(file) == depth + 1,
            lambda file: not is_named_as_mask(file[:-1]),
            lambda file: part and part in map(part_within, file[:-1]),
        ):
            files = list(filter(test, files)) or files
        return files


def _key(typed: str, root: Path) -> str:
    is_literal = "\\" in typed and os.sep == "/" and _is_file(root, typed)
    key = _IDLE_STEPS.sub("", typed if is_literal else typed.replace("\\", "/"))
    if key.startswith("~/"):
        key = Path(key).expanduser().as_posix()
    if key.isascii():
        return key
    # macOS and Linux disagree on whether é is one character or two.
    forms = (key, unicodedata.normalize("NFC", key), unicodedata.normalize("NFD", key))
    return next((form for form in forms if _is_file(root, form)), key)


def _is_file(root: Path, key: str) -> bool:
    return os.path.isfile(os.path.join(root, key))  # noqa: PTH113, PTH118 (Path's raise on bad names)


def _steps(key: str) -> list[str]:
    """The folders and the name in a path or in a server's address."""
    if _SERVED.match(key):
        key = unquote(key.partition("?d=")[2] or key.partition("?")[0])
    return [folded(step) for step in key.split("/") if step] or [""]


def _names(steps: list[str]) -> list[str]:
    return [steps[-1], _UPLOAD_PREFIX.sub("", steps[-1])] if "upload" in steps else steps[-1:]


def _several_fit(source: Source, wanted: Wanted, row: int, files: list[Parts]) -> AfieldError:
    cause = (
        f"'{wanted.paths[row]}' fits several files: {listing(map('/'.join, files), 3)}. Leave out "
        "the wrong ones with data.exclude=PATTERN, or build each path from the row's cells with "
        "data.path_template, as in FOLDER/{COLUMN}.jpg."
    )
    return row_error(source, wanted.numbers[row], cause)


def _namesake(source: Source, wanted: Wanted, row: int, file: Path, root: Path) -> AfieldError:
    cause = (
        f"there is no {wanted.paths[row]}. {file} has its name but is in another folder, so it may "
        f"be another image. Set data.root to the folder that the images were moved to, or to "
        f"{root} if that is the same image."
    )
    return row_error(source, wanted.numbers[row], cause)


def _url_error(source: Source, wanted: Wanted, row: int, root: Path) -> AfieldError:
    cause = (
        f"{wanted.paths[row]} is a URL, and no file below {root} has its name. Download the "
        "images into that folder, or set data.root to the one that holds them."
    )
    return row_error(source, wanted.numbers[row], cause)


def _none_found(source: Source, wanted: Wanted, root: Path, settings: DataSettings) -> AfieldError:
    if _URL.match(wanted.paths[0]):
        return _url_error(source, wanted, 0, root)
    example = example_image(root)
    fix = "That folder holds no images: set data.root to the one that does."
    if example:
        way = "Correct" if settings.path_template else "Build the paths from columns with"
        fix = (
            f"The images there have paths like {example}. {way} data.path_template, as in "
            "FOLDER/{COLUMN}.jpg; if the listed images are elsewhere, set data.root."
        )
    return AfieldError(
        f"None of the files that {source} lists is in or below {root}; the first is "
        f"'{wanted.paths[0]}'. {fix}"
    )
