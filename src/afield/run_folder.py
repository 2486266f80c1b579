"""A run's folder: its files, its lock, and the refusal to mix two runs in it."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
from afield.options import parse_assignments
from afield.runs.settings import Settings

FORMAT_VERSION = 1
LOCK_NAME = ".lock"


class FolderInUseError(AfieldError):
    """Another process holds the folder's lock."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder, making it if need be. The system lifts the lock when a process dies."""
    lock = FileLock(folder / LOCK_NAME, timeout=0.5)  # `is_locked` holds it for a moment.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise FolderInUseError(
            f"{folder} is in use by another process. Wait for it to end, or choose another --out."
        ) from None
    except OSError as error:
        raise AfieldError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from error
    try:
        yield
    finally:
        lock.release()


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
    """summary.json is written last: a run that has it is finished."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.results = self.path / "results.jsonl"
        self.summary = self.path / "summary.json"
        self.model = self.path / "model.safetensors"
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

    def claim(self, config: dict[str, Any], settings: Settings, overwrite: bool) -> None:
        """Start a run here, or make sure that the one here is the same. Needs the lock."""
        if self.config.exists() and not overwrite:
            self.require_same(settings, config["data"]["fingerprints"], config["inputs"])
            self.remove_litter()
        else:
            self.start(config)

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

    def require_same(
        self, settings: Settings, fingerprints: Mapping[str, str], inputs: Mapping[str, str]
    ) -> None:
        """Refuse settings, data or input files other than the stored ones, naming what differs."""
        config = self.read_config()
        stored = parse_assignments(config.get("settings", {}))
        # A setting that the run's release did not have yet was at its default.
        stored = {key: field.default for key, field, _ in settings.entries()} | stored
        differences = [
            f"{key} was {json.dumps(stored.get(key))} and is now {json.dumps(value)}"
            for key, value in settings.result_affecting().items()
            if json.dumps(stored.get(key)) != json.dumps(value)
        ]
        if "adapted" in config:
            differences = ["it is an adapted model"]
        if not differences:
            differences = _data_differences(config["data"]["fingerprints"], fingerprints)
            known = config.get("inputs", {})
            differences += [
                f"the {name} changed" for name in inputs if known.get(name) != inputs[name]
            ]
        if differences:
            raise AfieldError(
                f"{self.path} holds another run: {listing(differences, 6)}. "
                "Choose another --out, or pass --overwrite to replace it."
            )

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

    def remove_litter(self) -> None:
        """Delete what a killed process left half written."""
        for file in (self.config, *self._outputs):
            for partial in self.path.glob(f".{file.name}.*{PARTIAL_SUFFIX}"):
                partial.unlink(missing_ok=True)

    @property
    def _outputs(self) -> tuple[Path, ...]:
        derived = self.report, self.findings, self.decoder, self.adapted
        return self.summary, self.checkpoint, self.results, self.model, *derived


def _data_differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    def change(domain: str) -> str:
        if domain in old and domain in new:
            return f"the data of domain '{domain}' has changed"
        return f"domain '{domain}' is {'new in' if domain in new else 'gone from'} the data"

    return [change(name) for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
