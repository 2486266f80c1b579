"""Telling afield's three kinds of output folder apart, finished or not."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from afield.errors import AfieldError
from afield.files import read_json_object


def folder_kind(folder: Path) -> Literal["sweep", "cross-validation", "run"] | None:
    """Other programs write a config.json too, so that alone makes no run."""
    if any(folder.glob("sweep.json")):
        return "sweep"
    if any(folder.glob("crossval.json")) or any(folder.glob("folds/*/config.json")):
        return "cross-validation"
    if any(folder.glob("config.json")) and any(folder.glob("results.jsonl")):
        return "run"
    with suppress(AfieldError):
        return "run" if "afield_version" in read_json_object(folder / "config.json") else None
    return None
