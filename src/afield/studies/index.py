"""sweep.json, the index from a study's table cells to its runs, and the state of those runs."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from afield.errors import AfieldError, first_line
from afield.files import PathLike, read_json_object, read_text, write_text
from afield.storage.migrations.sweep import FORMAT_VERSION, migrate_index
from afield.storage.run_folder import RunFolder, is_locked

FILE_NAME = "sweep.json"
FAILURE_NAME = "failed.json"
SMOKE_NOTICE = "Smoke run on generated images and tiny random backbones: the figures mean nothing."
_MAX_BYTES = 2**28


@dataclass(frozen=True)
class RunSlot:
    """A run's place in a table. One run may have several.

    `validates_on` names the second held-out domain of a run that only serves leave-one-out
    selection, and `searched` holds this candidate's hyperparameters.
    """

    run: str
    dataset: str
    row: str
    column: str
    seed: int
    candidate: int = 0
    validates_on: str | None = None
    searched: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SweepIndex:
    """The contents of sweep.json.

    `domains` lists each data set's domains, and `fingerprints` their contents. `recipes` has
    every value of the recipes as the sweep first used them, which its later runs use too.
    """

    places: list[RunSlot]
    domains: dict[str, list[str]] = field(default_factory=dict)
    protocol: str = "holdout"
    title: str = ""
    baseline: str | None = None
    published: dict[str, Any] = field(default_factory=dict)
    plotted: list[str] = field(default_factory=list)
    math: bool = False
    smoke: bool = False
    fingerprints: dict[str, dict[str, str]] = field(default_factory=dict)
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def runs(self) -> list[str]:
        return list(dict.fromkeys(place.run for place in self.places))

    def write(self, folder: Path) -> None:
        write_text(
            folder / FILE_NAME, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})
        )

    @classmethod
    def read(cls, folder: Path) -> "SweepIndex":
        path = folder / FILE_NAME
        if not path.is_file():
            raise AfieldError(f"{folder} is no sweep: it has no {FILE_NAME}.")
        text = read_text(path, _MAX_BYTES)
        try:
            document = json.loads(text)
            migrate_index(path, document)
            return cls([RunSlot(**each) for each in document.pop("places")], **document)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise AfieldError(
                f"{path} is damaged ({first_line(error)}). Delete it and start the sweep again: "
                "finished runs are kept."
            ) from error


def run_folder(sweep: Path, run: str) -> RunFolder:
    return RunFolder(sweep / "runs" / Path(run).name)


def state_of(folder: RunFolder) -> str:
    """One of done, running, failed and waiting. An interrupted run is waiting."""
    if folder.is_finished:
        return "done"
    if is_locked(folder.path):
        return "running"
    return "failed" if (folder.path / FAILURE_NAME).exists() else "waiting"


@dataclass(frozen=True)
class SweepStatus:
    """Counts of runs. `seconds` and `disk_bytes` are a dry run's estimates for those not done."""

    runs: int
    done: int
    running: int
    failed: int
    waiting: int
    failures: list[dict[str, str]] = field(default_factory=list)
    smoke: bool = False
    seconds: float | None = None
    disk_bytes: int | None = None
    warnings: list[dict[str, str]] = field(default_factory=list)  # Of runs that are done.


def sweep_status(folder: PathLike) -> SweepStatus:
    """The state of the sweep in `folder`, with the error of each failed run."""
    path = Path(folder).expanduser()
    return status_of(SweepIndex.read(path), path)


def status_of(index: SweepIndex, sweep: Path) -> SweepStatus:
    """A finished run whose files are damaged counts as failed."""
    count: Counter[str] = Counter()
    failures, warnings = [], []
    for name, place in {place.run: place for place in index.places}.items():
        folder = run_folder(sweep, name)
        state, about = state_of(folder), {"folder": str(folder.path)}
        if state == "done":
            try:
                folder.read_config()
                said = folder.read_summary().get("training_warnings", [])
                warnings += [about | {"warning": each} for each in said]
            except AfieldError as error:
                title = f"{place.dataset}/{place.column}, {place.row}, seed {place.seed}"
                failures.append(about | {"run": title, "error": str(error)})
                state = "failed"
        elif state == "failed":
            with suppress(AfieldError):  # It may be tried again at this very moment.
                failure = read_json_object(folder.path / FAILURE_NAME)
                failures.append(about | {key: str(failure.get(key)) for key in ("run", "error")})
        count[state] += 1
    counts = count["done"], count["running"], count["failed"], count["waiting"]
    warnings = [] if index.smoke else warnings
    return SweepStatus(count.total(), *counts, failures, index.smoke, warnings=warnings)
