"""Labels that are kept image by image, and label files that afield does not read."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from posixpath import basename, splitext

from afield.data.names import tidy
from afield.data.problems import Problem, counted
from afield.data.readers.manifests.formats import TABLE_SUFFIXES
from afield.data.readers.other_formats import refusal
from afield.data.readers.tree import Folder
from afield.errors import AfieldError
from afield.files import read_text

_TEACHABLE_MACHINE = re.compile(r"(.+)-!-\d+\.\w+")
_PER_IMAGE = {
    ".xml": "XML, as Pascal VOC and LabelImg write it",
    ".txt": "text, as YOLO writes it",
    ".json": "JSON, as LabelMe writes it",
    ".mat": "MATLAB",
    ".cls": "WebDataset's, which are read only if most images have one",
}
_LABEL_NAME = re.compile(r"label|annot|annos|truth|metadata", re.IGNORECASE)
_SPREADSHEETS = (".xls", ".ods", ".numbers")
_NO_LABELS = (".py", ".ipynb", ".md", ".html", ".pdf", ".cache", ".names", ".pbtxt", ".sh", ".log")
_MAX_LABEL_BYTES = 2**16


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
            message = (
                f"afield does not read the {counted(count, 'file')} that describe an image each, "
                f"such as {path} ({_PER_IMAGE[suffix]}). If they hold the labels, list the images "
                "and labels in a CSV file."
            )
            yield Problem("unread_labels", str(path), message)
    for name in sorted({*others} - {*sidecars}):
        is_named = _LABEL_NAME.search(basename(name)) or name.lower().endswith(_SPREADSHEETS)
        if (
            is_named
            and name.count("/") < 3
            and not name.lower().endswith(TABLE_SUFFIXES + _NO_LABELS)
        ):
            cause = refusal(name) or "afield does not read its format. Save the labels as CSV."
            yield Problem(
                "unread_labels", str(root / name), f"{root / name} may hold labels, but {cause}"
            )
