"""The progress of a sweep."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from afield.errors import AfieldError
from afield.files import PathLike, read_json_object
from afield.studies.index import FAILURE_NAME, SweepIndex, run_folder, state_of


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


def sweep_status(folder: PathLike) -> SweepStatus:
    """The state of the sweep in `folder`, with the error of each failed run."""
    path = Path(folder).expanduser()
    return status_of(SweepIndex.read(path), path)


def status_of(index: SweepIndex, sweep: Path) -> SweepStatus:
    folders = [run_folder(sweep, name) for name in index.runs]
    states = [state_of(folder) for folder in folders]
    failures = []
    for folder, state in zip(folders, states, strict=True):
        if state == "failed":
            with suppress(AfieldError):  # It may be tried again at this very moment.
                failure = read_json_object(folder.path / FAILURE_NAME)
                about = {key: str(failure.get(key)) for key in ("run", "error")}
                failures.append({"folder": str(folder.path), **about})
    count = Counter(states)
    counts = count["done"], count["running"], count["failed"], count["waiting"]
    return SweepStatus(len(states), *counts, failures=failures, smoke=index.smoke)
