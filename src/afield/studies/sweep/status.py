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
