"""Labels inside a data folder: tables, weighed against its folders, and files per image."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from posixpath import basename, splitext
from typing import NamedTuple

from afield.data.catalogue import Entry
from afield.data.names import Part, common_folder, name_key, part_within, tidy
from afield.data.problems import Problem, counted
from afield.data.readers.annotations import read_sidecar
from afield.data.readers.labels import label_sets
from afield.data.readers.manifests.entries import TableEntries, read_table
from afield.data.readers.manifests.formats import TABLE_SUFFIXES, open_table
from afield.data.readers.manifests.reader import keys_from
from afield.data.readers.manifests.table import PLAIN, NoLabelsError
from afield.data.readers.manifests.voc import VOC_FOLDER, voc_splits
from afield.data.readers.other_formats import refusal
from afield.data.readers.patterns import selector
from afield.data.readers.tree import Folder
from afield.data.settings import DataSettings
from afield.errors import AfieldError, listing
from afield.files import read_text

_USUAL_NAME = re.compile(r"label|annotation|metadata|classes|truth|manifest", re.IGNORECASE)
_OUTPUT_NAME = re.compile(r"submission|predict|readme|licen[sc]e", re.IGNORECASE)
_DEEPEST = 3
# More tables than this in one folder describe an image each.
_MOST_PER_FOLDER = 64
# A table that cannot be read is worth a word if it has rows for this fraction of the images.
_LEAST_ROWS = 0.2
_TEACHABLE_MACHINE = re.compile(r"(.+)-!-\d+\.\w+")
_PER_IMAGE = {
    ".xml": "XML, as Pascal VOC and LabelImg write it",
    ".txt": "text, as YOLO writes it",
    ".json": "JSON, as LabelMe writes it",
    ".mat": "MATLAB",
    ".cls": "WebDataset's, which are read only if most images have one",
}
_LABEL_NAME = re.compile(r"label|annot|annos|truth|metadata", re.IGNORECASE)
# Binary formats in which people keep labels.
_DATA_FILES = (
    *(".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".csv.gz", ".json.gz", ".npy", ".pkl"),
    *(".pickle", ".mat", ".feather", ".arrow", ".sqlite", ".sav", ".dta", ".rds", ".rdata"),
)
_CHECKSUMS = re.compile(r"md5|sha\d|checksum", re.IGNORECASE)
# A file is about the images if its start names half of them, or this many.
_PEEKED_BYTES, _MANY_NAMES, _MOST_PEEKED = 2**20, 200, 16
_NO_LABELS = (".py", ".ipynb", ".md", ".html", ".pdf", ".cache", ".names", ".pbtxt", ".sh", ".log")
_MAX_LABEL_BYTES = 2**16


class LabelTable(NamedTuple):
    """A table that was read, and its paths from the data folder."""

    found: TableEntries
    keys: list[str]


def find_tables(root: Path, tree: Folder) -> list[Path]:
    """The files near the top of a folder that may be label tables, the likeliest first."""
    paths, stack = [], [tree]
    stems = cache(lambda: {n.rpartition(".")[0] for f in tree.descendants() for n in f.images})
    while stack:
        folder = stack.pop()
        if folder.name == VOC_FOLDER[0] and (
            lists := voc_splits(root.joinpath(*folder.parts, "Main"))
        ):
            paths += lists
            continue
        if len(folder.parts) < _DEEPEST:
            stack += folder.children + folder.empty_children
        names = [name for name in folder.other_files if name.lower().endswith(TABLE_SUFFIXES)]
        names = [name for name in names if not _OUTPUT_NAME.search(name)]
        # A file with an image's name describes that image.
        names = [n for n in names if n.rpartition(".")[0] not in stems()]
        if len(names) > _MOST_PER_FOLDER:
            names = list(filter(_USUAL_NAME.search, names))[:_MOST_PER_FOLDER]
        paths += [root.joinpath(*folder.parts, name) for name in names]
    return sorted(paths, key=lambda p: (not part_within(p.stem), not _has_usual_name(p), p))


def choose_tables(
    root: Path, tree: Folder, paths: list[Path], by_folder: list[Entry], settings: DataSettings
) -> tuple[list[LabelTable], list[Problem]]:
    """The tables to take labels from, and warnings about the others.

    `by_folder` are the images in credible class folders. Without any, a table's error is raised.
    """
    # Lists beside class folders repeat them, and are long.
    if by_folder:
        is_voc = {path for path in paths if path.parent.parts[-2:] == VOC_FOLDER}
        paths = [
            p for p in paths if p.suffix != ".txt" or _USUAL_NAME.search(p.name) or p in is_voc
        ]
    if settings.exclude:
        is_kept = selector(replace(settings, include=()))
        paths = [path for path in paths if is_kept(path.relative_to(root).as_posix())]
    folder_labels = {entry.key: entry.label for entry in by_folder} if paths else {}
    chosen: list[LabelTable] = []
    reasons: dict[Path, str] = {}
    failures: list[tuple[Path, AfieldError]] = []
    for path in paths:
        try:
            table = _read(root, path, settings)
        except AfieldError as error:
            if _lists_images(path, tree, root, settings):
                failures.append((path, error))
            continue
        reason = _why_folders_win(path, table, folder_labels, settings) if table else ""
        if reason:
            reasons[path] = reason
        elif table and reason is None and (new := _without_repeats(table, chosen)):
            chosen.append(new)
    for path, failure in failures:
        is_part = part_within(str(path.relative_to(root).with_suffix("")))
        if chosen and is_part is Part.TEST and isinstance(failure, NoLabelsError):
            continue
        if not by_folder and (not chosen or is_part):
            raise failure
        reasons[path] = f"is not used. {failure}"
    return chosen, [Problem("unused_table", str(p), f"{p} {why}") for p, why in reasons.items()]


def _has_usual_name(path: Path) -> bool:
    return bool(_USUAL_NAME.search(path.stem) or part_within(path.stem))


def _read(root: Path, path: Path, settings: DataSettings) -> LabelTable | None:
    """None for a table that `afield predict` wrote."""
    table = open_table(path, settings)
    if "confidence" in table.header.cells and not settings.label_column:
        return None
    part = part_within(path.stem) or Part.NONE
    found = read_table(path, table, path.parent, replace(settings, root=None), part)
    return LabelTable(found, keys_from(root, found, (e.key for e in found.entries)))


def _lists_images(path: Path, tree: Folder, root: Path, settings: DataSettings) -> bool:
    """Whether a table that cannot be used is about the images, unlike a list of class names."""
    if path.suffix.lower() in (".json", ".jsonl", ".xml") and _names_images(path, tree):
        return True
    try:
        rows = sum(1 for _ in open_table(path, settings).rows)
    except AfieldError:
        with suppress(OSError):
            return path.suffix != ".txt" and _has_usual_name(path) and path.stat().st_size > 0
        return True
    folder = tree
    for name in path.relative_to(root).parts[:-1]:
        folder = next((child for child in folder.children if child.name == name), folder)
    folders = max(len(each.children) for each in folder.descendants())
    is_class_list = rows <= folders + 1 and rows < folder.total
    is_text = path.suffix == ".txt" and not _has_usual_name(path)
    return rows >= max(_LEAST_ROWS * folder.total, 2) and not is_class_list and not is_text


def _names_images(path: Path, tree: Folder) -> bool:
    """Whether a file in any format mentions many of the images, as a label file must."""
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            return False
        with path.open("rb") as file:
            start = file.read(_PEEKED_BYTES)
    except OSError:
        return False
    words = set(re.findall(r"[\w.-]+", start.decode(errors="replace")))
    names = {name.rpartition(" ")[2] for folder in tree.descendants() for name in folder.images}
    stems = {name: name.rpartition(".")[0] for name in names}
    named = sum(n in words or (s in words and not s.isdecimal()) for n, s in stems.items())
    return named >= min(len(names) / 2, _MANY_NAMES) and not _CHECKSUMS.search(path.name)


def _why_folders_win(
    path: Path, table: LabelTable, folder_labels: dict[str, str], settings: DataSettings
) -> str | None:
    """None if the table is to be used. Otherwise a warning, or "" if none is needed."""
    if len(set(folder_labels.values())) < 2:
        return None
    labels = (name_key(entry.label) for entry in table.found.entries)
    both = [(folder_labels.get(key), label) for key, label in zip(table.keys, labels, strict=True)]
    pairs = {(name_key(folder), label) for folder, label in both if folder is not None}
    in_folders = sum(folder is not None for folder, _ in both)
    if 2 * in_folders < len(both):  # It labels other images, as for `val` beside class folders.
        if set(map(name_key, set(folder_labels.values()))) & {label for _, label in both}:
            return None
        return "is not used: none of its labels is the name of a class folder. Rename one kind."
    start = common_folder(table.keys)
    if 2 * in_folders < sum(key.startswith(start) for key in folder_labels):
        return ""
    if settings.label_column or settings.domain_column or settings.group_column:
        return None
    if table.found.kind != PLAIN and any(folder != label for folder, label in pairs):
        return None  # An export's folders are subsets, even if each has one label.
    if len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):
        more = [f"{role}s" for role in ("domain", "group", "split") if role in table.found.roles]
        if set(more) <= {"domains"} and _domains_are_folders(table):
            return ""
        return (
            f"only repeats the class folders' labels. To use its {listing(more)}, give it as DATA."
        )
    if _has_usual_name(path) or table.found.kind != PLAIN:
        return None
    return "has other labels than the class folders, and is not used. To use it, give it as DATA."


def _domains_are_folders(table: LabelTable) -> bool:
    pairs = zip(table.found.entries, table.keys, strict=True)
    return all(not entry.domain or entry.domain in key for entry, key in pairs)


def _without_repeats(table: LabelTable, earlier: list[LabelTable]) -> LabelTable | None:
    """The rows that no earlier table has. Tables that mostly overlap must agree."""
    for other in earlier:
        known = dict(_labels(other))
        shared = [(key, label) for key, label in _labels(table) if key in known]
        if 2 * len(shared) < min(len(table.keys), len(other.keys)):
            continue  # A few images in two splits are a leak, which screening reports.
        if differing := set(shared) - set(_labels(other)):
            raise AfieldError(
                f"{other.found.source} and {table.found.source} label the same images in "
                f"different ways, such as {min(differing)[0]}. Give the right one as DATA, or "
                "leave out the other with data.exclude."
            )
        new = [place for place, key in enumerate(table.keys) if key not in known]
        found = replace(table.found, entries=[table.found.entries[place] for place in new])
        table = LabelTable(found, [table.keys[place] for place in new])
    return table if table.keys else None


def _labels(table: LabelTable) -> Iterator[tuple[str, str]]:
    cells = [entry.label for entry in table.found.entries]
    sets = label_sets(set(cells)) if table.found.multi_label else {}
    return zip(table.keys, (sets.get(cell, cell) for cell in cells), strict=True)


def labels_by_file(root: Path, tree: Folder) -> tuple[str, dict[str, str]] | None:
    """The name of the format and each image's label, if most images have one in such a format."""
    if files := {path for path in tree.other_paths() if path.endswith(".cls")}:
        sidecars = {path: _sample_key(path) + ".cls" for path in tree.paths()}
        sidecars |= {p: own for p in sidecars if (own := splitext(p)[0] + ".cls") in files}
        if 2 * sum(each in files for each in sidecars.values()) > tree.total:
            labels = {p: _label_in(root / f) if f in files else "" for p, f in sidecars.items()}
            return "WebDataset samples, with each class from a .cls file", labels
    if "-!-" in next(tree.paths()):
        matches = {path: _TEACHABLE_MACHINE.fullmatch(basename(path)) for path in tree.paths()}
        labels = {path: tidy(match[1]) if match else "" for path, match in matches.items()}
        if 2 * sum(map(bool, labels.values())) > tree.total:
            return "a Teachable Machine project, with each class from the file's name", labels
    return None


def _sample_key(path: str) -> str:
    """WebDataset's key ends at the name's first dot."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _label_in(path: Path) -> str:
    label = read_text(path, _MAX_LABEL_BYTES, encoding=None).strip()
    if not label.isprintable():
        raise AfieldError(f"{path} should hold one class, on one line. Correct it.")
    return label


def unread_labels(root: Path, tree: Folder) -> Iterator[Problem]:
    """The files that may hold labels, in a format that afield does not read."""
    if not (others := list(tree.other_paths())):
        return
    stems = {splitext(basename(path))[0] for path in tree.paths()}
    sidecars = [p for p in others if splitext(basename(p))[0] in stems]
    for suffix, count in Counter(splitext(path)[1].lower() for path in sidecars).items():
        if suffix in _PER_IMAGE and 5 * count >= len(stems):
            path = root / next(path for path in sidecars if path.lower().endswith(suffix))
            with suppress(AfieldError):
                if read_sidecar(path):  # Boxes beside class folders supervise tiles.
                    continue
            message = (
                f"afield does not read the {counted(count, 'file')} that describe an image each, "
                f"such as {path} ({_PER_IMAGE[suffix]}). If they hold the labels, list the images "
                "and labels in a CSV file."
            )
            yield Problem("unread_labels", str(path), message)
    names = [name for name in sorted({*others} - {*sidecars}) if name.count("/") < _DEEPEST]
    names = [name for name in names if not name.lower().endswith(TABLE_SUFFIXES + _NO_LABELS)]
    peeked = sorted(names, key=lambda name: name.count("/"))[:_MOST_PEEKED]
    for name in names:
        is_named = _LABEL_NAME.search(basename(name)) or name.lower().endswith(_DATA_FILES)
        if is_named or (name in peeked and _names_images(root / name, tree)):
            cause = refusal(name) or "afield does not read its format. Save the labels as CSV."
            yield Problem(
                "unread_labels", str(root / name), f"{root / name} may hold labels, but {cause}"
            )
