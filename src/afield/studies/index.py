"""sweep.json: the index from a study's table cells to its runs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from afield.errors import AfieldError, first_line
from afield.files import read_text, write_text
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
