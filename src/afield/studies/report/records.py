"""What model selection needs to know of runs, whoever recorded them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from afield.errors import AfieldError
from afield.files import read_text
from afield.studies.index import SweepIndex

Parsed = TypeVar("Parsed")
_MAX_RESULTS_BYTES = 2**27


class Checkpoint(NamedTuple):
    """Accuracies at one step: on source validation, and on each held-out domain's two parts."""

    step: int
    validation: float
    test: Mapping[str, float]
    reserved: Mapping[str, float]


@dataclass(frozen=True)
class RunRecord:
    """A run's accuracies. `chosen` is the checkpoint that source validation selected."""

    chosen: Checkpoint
    checkpoints: list[Checkpoint]
    backbone: str = ""
    complete: bool = True
    warnings: tuple[str, ...] = ()
    releases: frozenset[str] = frozenset()  # Of afield; two if one began it and another ended it.


@dataclass
class Study:
    """A sweep's index and its runs' records. `absent` says why a run has no record."""

    index: SweepIndex
    records: dict[str, RunRecord] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


def accuracy(value: Any) -> float:
    """A recorded accuracy, or a ValueError."""
    if not 0 <= value <= 1:
        raise ValueError(value)
    return value


def read_lines(path: Path, parse: Callable[[Any], Parsed], skipped: list[str]) -> list[Parsed]:
    """The lines of a results.jsonl that `parse` takes. The others are named in `skipped`."""
    try:
        text = read_text(path, _MAX_RESULTS_BYTES)
    except AfieldError as error:
        skipped.append(str(error))
        return []
    parsed = []
    for number, line in enumerate(text.splitlines(), start=1):
        try:
            if line.strip():
                parsed.append(parse(json.loads(line)))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            skipped.append(f"Line {number} of {path} is half written or no record.")
    return parsed
