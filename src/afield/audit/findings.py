"""The problems that only `check --deep` finds. Their extra fields are in its JSON too."""

from dataclasses import dataclass

from afield.data.problems import Problem


@dataclass(frozen=True)
class NearDuplicate(Problem):
    """`path` shows the same picture as `other`. `across` has any of split, domain and class."""

    other: str
    likeness: float
    across: list[str]


@dataclass(frozen=True)
class SuspectLabel(Problem):
    """`path` has the class `label`, which is wrong with `probability`, and looks `suggested`."""

    label: str
    suggested: str
    probability: float


@dataclass(frozen=True)
class ShortcutProblem(Problem):
    """`cue` gives `classes` away in the domain `path`; in the data as a whole, if that is empty."""

    cue: str
    classes: list[str]
    accuracy: float
    chance: float
