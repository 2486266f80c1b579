"""A run's folder: the names of its files, and its lock."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from afield.errors import AfieldError
from afield.files import (
    PARTIAL_SUFFIX,
    PathLike,
    read_json_object,
    read_text,
    write_json,
    write_text,
)
from afield.storage.migrations.run import FORMAT_VERSION, migrate_config

LOCK_NAME = ".lock"
MODEL_NAME = "model.safetensors"
RUN_FILES = (
    *(MODEL_NAME, "config.json", "results.jsonl", "findings.json", "report.html"),
    *("decoder.safetensors", "adapted.json", "checkpoint.pt", "summary.json"),
)
# A cross-validation's runs: one for each fold, and the one on all the data.
FOLDS_NAME, FINAL_NAME = "folds", "final"
_SUMMARY_KEYS = (
    *("classes", "sources", "validation_accuracy", "source_accuracy", "selected_step", "seconds"),
    *("holdout_accuracy", "holdout_balanced_accuracy", "holdout_class_accuracy", "holdout_images"),
    *("holdout_calibration_error", "holdout_commonest_class", "holdout_commonest_answer"),
    *("reserved_accuracy", "temperature", "source_calibration_error", "unreadable", "problems"),
    *("backbone", "pretraining", "image_size", "method", "stylize", "averaging", "steps"),
)


class FolderInUseError(AfieldError):
    """Another process holds the folder's lock."""


class OtherRunError(AfieldError):
    """The folder holds a run with other settings or data."""


class DamagedRunError(AfieldError):
    """One of a run's files is not as afield wrote it."""


def damaged(file: Path, cause: str) -> DamagedRunError:
    """The error for a damaged file of a run, with the fix."""
    return DamagedRunError(
        f"{file} is damaged ({cause}). To train the run again, pass --overwrite; in a sweep or "
        f"a cross-validation, delete {file.parent} instead and give the same command."
    )


def require_keys(file: Path, document: Any, keys: Iterable[str]) -> None:
    """Raise unless the JSON `document` from `file` has each key, which may be dotted."""
    for key in keys:
        value = document
        for part in key.split("."):
            if not isinstance(value, dict) or part not in value:
                raise damaged(file, f"it has no '{key}'")
            value = value[part]


@contextmanager
def locked(folder: Path, seconds: float = 0.5) -> Iterator[None]:
    """Hold the folder, making it if need be. The system lifts the lock when a process dies."""
    lock = FileLock(folder / LOCK_NAME, timeout=seconds)  # `is_locked` holds it for a moment.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = lock.acquire()
    except Timeout:
        raise _in_use(folder) from None
    except OSError as error:
        raise AfieldError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from error
    with held:
        yield


def require_unlocked(folder: Path) -> None:
    if is_locked(folder):
        raise _in_use(folder)


def _in_use(folder: Path) -> FolderInUseError:
    return FolderInUseError(
        f"{folder} is in use by another process. Wait for it to end, or choose another --out."
    )


def is_locked(folder: Path) -> bool:
    """Whether a living process holds the folder."""
    if not (folder / LOCK_NAME).exists():
        return False
    try:
        with FileLock(folder / LOCK_NAME, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # Someone else's folder: there is no telling.
        return False


class RunFolder:
    """The files of a run. summary.json is written last, so a run that has it is finished."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.results = self.path / "results.jsonl"
        self.summary = self.path / "summary.json"
        self.model = self.path / MODEL_NAME
        self.report = self.path / "report.html"
        self.findings = self.path / "findings.json"
        self.decoder = self.path / "decoder.safetensors"
        self.adapted = self.path / "adapted.json"
        self.checkpoint = self.path / "checkpoint.pt"
        self.tensorboard = self.path / "tensorboard"

    @property
    def is_finished(self) -> bool:
        return self.summary.is_file() and self.config.is_file()

    def read_config(self) -> dict[str, Any]:
        try:
            config = read_json_object(self.config)
        except AfieldError as error:
            if self.config.is_file() and not isinstance(error.__cause__, OSError):
                raise self._not_a_config("it is not valid JSON") from error
            raise
        version = config.get("format_version")
        if "afield_version" not in config or not isinstance(version, int):
            raise self._not_a_config("it states no version")
        try:
            migrate_config(self.path, config)
        except (AttributeError, KeyError, TypeError) as error:
            raise damaged(self.config, "its settings cannot be read") from error
        return config

    def read_summary(self) -> dict[str, Any]:
        """A trained run's summary, with all the keys that every release has written."""
        try:
            summary = read_json_object(self.summary)
        except AfieldError as error:
            if isinstance(error.__cause__, OSError):
                raise
            raise damaged(self.summary, "it is not valid JSON") from error
        require_keys(self.summary, summary, _SUMMARY_KEYS)
        return summary

    def start(self, config: dict[str, Any]) -> None:
        """Begin a run in a folder that holds none."""
        write_json(self.config, {"format_version": FORMAT_VERSION, **config})

    def write_records(self, records: list[dict[str, Any]]) -> None:
        write_text(self.results, "".join(json.dumps(record) + "\n" for record in records))

    def read_records(self) -> list[dict[str, Any]]:
        try:
            return [
                json.loads(line) for line in read_text(self.results, 2**27).splitlines() if line
            ]
        except ValueError as error:
            raise damaged(self.results, str(error)) from error

    def finish(self, summary: dict[str, Any]) -> None:
        write_json(self.summary, summary)
        self.checkpoint.unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        """Delete what a killed process left half written."""
        for name in RUN_FILES:
            for partial in self.path.glob(f".{name}.*{PARTIAL_SUFFIX}"):
                partial.unlink(missing_ok=True)

    def _not_a_config(self, cause: str) -> AfieldError:
        if self.is_afields():
            return damaged(self.config, cause)
        return AfieldError(
            f"{self.config} is not an afield run's ({cause}). Choose another --out, or delete the "
            "folder if it holds nothing that you need."
        )

    def is_afields(self) -> bool:
        """Whether afield wrote here. Other programs use the same file names, but not these keys."""
        for file in (self.config, self.results, self.summary):
            with suppress(OSError), file.open("rb") as opened:
                if re.search(rb'"(afield_version|source_accuracy)":', opened.read(2**20)):
                    return True
        return False


def runs_in(folder: Path) -> list[Path]:
    """The folder itself if it is a run, or else the runs of its cross-validation."""
    paths = folder, *sorted(folder.glob(f"{FOLDS_NAME}/*/")), folder / FINAL_NAME
    runs = [path for path in paths if RunFolder(path).is_afields()]
    return runs[:1] if folder in runs else runs


def folder_kind(folder: Path) -> Literal["site", "sweep", "cross-validation", "run"] | None:
    """What afield keeps in `folder`, finished or not. Other programs write a config.json too."""
    try:
        folder.exists()
    except OSError as error:  # A name that is too long, or a folder that may not be searched.
        raise AfieldError(f"Cannot use {folder}: {error.strerror}. Choose another path.") from error
    if any(folder.glob("site.sqlite")):
        return "site"
    if any(folder.glob("sweep.json")):
        return "sweep"
    if any(folder.glob("crossval.json")) or any(folder.glob(f"{FOLDS_NAME}/*/config.json")):
        return "cross-validation"
    if any(folder.glob("config.json")) and any(folder.glob("results.jsonl")):
        return "run"
    with suppress(AfieldError):
        return "run" if "afield_version" in read_json_object(folder / "config.json") else None
    return None
