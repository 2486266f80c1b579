"""DomainBed's three model selection rules, and what they need to know of runs."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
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


@dataclass
class Candidate:
    """One set of hyperparameters: its run, and its runs that also hold out each source in turn."""

    run: RunRecord | None = None
    without: dict[str, RunRecord | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    """The domains whose mean accuracy is reported, and the sources that trained for them."""

    domains: tuple[str, ...]
    sources: tuple[str, ...]

    def mean(self, accuracies: Mapping[str, float]) -> float:
        return fmean(accuracies[domain] for domain in self.domains)


# A rule gives a candidate's selection score and test accuracy, or None if runs are missing.
Verdict = tuple[float, float] | None
Rule = Callable[[Candidate, Target], Verdict]


def by_source_validation(candidate: Candidate, target: Target) -> Verdict:
    """The best mean accuracy on the sources' validation images."""
    if candidate.run is None:
        return None
    return candidate.run.chosen.validation, target.mean(candidate.run.chosen.test)


def by_leaving_one_out(candidate: Candidate, target: Target) -> Verdict:
    """The best mean accuracy on each source when it was held out too, at steps that all have."""
    runs = {source: candidate.without.get(source) for source in target.sources}
    if candidate.run is None or not runs or None in runs.values():
        return None
    by_step = [
        {each.step: each.test[source] for each in run.checkpoints}
        for source, run in runs.items()
        if run is not None
    ]
    choices = [
        (fmean(accuracies[each.step] for accuracies in by_step), target.mean(each.test))
        for each in candidate.run.checkpoints
        if all(each.step in accuracies for accuracies in by_step)
    ]
    return max(choices, key=lambda choice: choice[0], default=None)


def by_oracle(candidate: Candidate, target: Target) -> Verdict:
    """The last checkpoint, judged on the held-out domain: its reserved part, if it has one."""
    if candidate.run is None or not candidate.run.checkpoints:
        return None
    last: Checkpoint = candidate.run.checkpoints[-1]
    judged = last.reserved if set(target.domains) <= last.reserved.keys() else last.test
    return target.mean(judged), target.mean(last.test)


RULES: dict[str, Rule] = {
    "validation": by_source_validation,
    "leave-one-out": by_leaving_one_out,
    "oracle": by_oracle,
}
TITLES = {
    "validation": "chosen on source validation",
    "leave-one-out": "chosen by leave-one-domain-out validation",
    "oracle": "ORACLE: chosen on the held-out domain itself",
}


def select(
    rule: str, candidates: Mapping[int, Candidate], target: Target
) -> list[tuple[int, float]]:
    """Each candidate that can be judged, with its test accuracy. The winner is the last.

    Ties go to the later candidate.
    """
    choices = [
        (choice[0], number, choice[1])
        for number, candidate in candidates.items()
        if (choice := RULES[rule](candidate, target))
    ]
    return [(number, accuracy) for _, number, accuracy in sorted(choices)]
