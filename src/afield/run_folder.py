"""A run's folder: the names of its files, and its lock."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from afield.errors import AfieldError, listing, require_known_format
from afield.files import (
    PARTIAL_SUFFIX,
    PathLike,
    read_json_object,
    read_text,
    write_json,
    write_text,
)

FORMAT_VERSION = 1
LOCK_NAME = ".lock"
MODEL_NAME = "model.safetensors"
# A cross-validation's runs: one for each fold, and the one on all the data.
FOLDS_NAME, FINAL_NAME = "folds", "final"


class FolderInUseError(AfieldError):
    """Another process holds the folder's lock."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder, making it if need be. The system lifts the lock when a process dies."""
    lock = FileLock(folder / LOCK_NAME, timeout=0.5)  # `is_locked` holds it for a moment.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = lock.acquire()
    except Timeout:
        raise FolderInUseError(
            f"{folder} is in use by another process. Wait for it to end, or choose another --out."
        ) from None
    except OSError as error:
        raise AfieldError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from error
    with held:
        yield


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
        config = read_json_object(self.config)
        version = config.get("format_version")
        if "afield_version" not in config or not isinstance(version, int):
            raise AfieldError(f"{self.config} is not an afield run's. Choose another --out.")
        require_known_format(self.path, version, FORMAT_VERSION)
        return config

    def start(self, config: dict[str, Any]) -> None:
        """Begin afresh, in place of any run that is here. Needs the lock."""
        if self.config.exists():
            self.clear()
        elif taken := [file.name for file in self._outputs if file.exists()]:
            raise AfieldError(
                f"{self.path} is no afield run, and its {listing(taken)} would be replaced. "
                "Choose another --out."
            )
        write_json(self.config, {"format_version": FORMAT_VERSION, **config})

    def clear(self) -> None:
        """Delete the run, and nothing that afield did not write. Needs the lock."""
        self.read_config()
        for file in (*self._outputs, self.config):
            file.unlink(missing_ok=True)
        shutil.rmtree(self.tensorboard, ignore_errors=True)

    def write_records(self, records: list[dict[str, Any]]) -> None:
        write_text(self.results, "".join(json.dumps(record) + "\n" for record in records))

    def read_records(self) -> list[dict[str, Any]]:
        try:
            return [
                json.loads(line) for line in read_text(self.results, 2**27).splitlines() if line
            ]
        except ValueError as error:
            raise AfieldError(f"{self.results} is damaged: {error}.") from error

    def finish(self, summary: dict[str, Any]) -> None:
        write_json(self.summary, summary)
        self.checkpoint.unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        """Delete what a killed process left half written."""
        for file in (self.config, *self._outputs):
            for partial in self.path.glob(f".{file.name}.*{PARTIAL_SUFFIX}"):
                partial.unlink(missing_ok=True)

    @property
    def _outputs(self) -> tuple[Path, ...]:
        derived = self.report, self.findings, self.decoder, self.adapted
        return self.summary, self.checkpoint, self.results, self.model, *derived


def folder_kind(folder: Path) -> Literal["sweep", "cross-validation", "run"] | None:
    """What afield keeps in `folder`, finished or not. Other programs write a config.json too."""
    if any(folder.glob("sweep.json")):
        return "sweep"
    if any(folder.glob("crossval.json")) or any(folder.glob(f"{FOLDS_NAME}/*/config.json")):
        return "cross-validation"
    if any(folder.glob("config.json")) and any(folder.glob("results.jsonl")):
        return "run"
    with suppress(AfieldError):
        return "run" if "afield_version" in read_json_object(folder / "config.json") else None
    return None
