"""Telling afield's three kinds of output folder apart, finished or not."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from afield.errors import AfieldError
from afield.files import read_json_object

FolderKind = Literal["sweep", "cross-validation", "run"]

_MARKS: dict[FolderKind, tuple[str, ...]] = {
    "sweep": ("sweep.json",),
    "cross-validation": ("crossval.json", "folds/*/config.json"),
    "run": ("summary.json", "results.jsonl", "checkpoint.pt"),
}


def folder_kind(folder: Path) -> FolderKind | None:
    """A lone config.json counts only if afield wrote it, since model folders have one too."""
    for kind, marks in _MARKS.items():
        if any(next(folder.glob(mark), None) for mark in marks):
            return kind
    with suppress(AfieldError):
        return "run" if "afield_version" in read_json_object(folder / "config.json") else None
    return None
