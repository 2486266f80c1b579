"""DomainBed's three model selection rules, over a cell's checkpoints and hyperparameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from afield.studies.report.records import Checkpoint, RunRecord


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
