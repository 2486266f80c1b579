"""Warnings about a data set."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

_DEEP_KINDS = ("near_duplicate", "suspect_label", "shortcut")


@dataclass(frozen=True)
class Problem:
    """One finding. The message stands alone: it says where, what, and what to do about it."""

    kind: str
    path: str
    message: str


def condense(problems: Iterable[Problem], per_kind: int = 10) -> tuple[Problem, ...]:
    """The first few problems of each kind, and a count of the others."""
    by_kind: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        by_kind[problem.kind].append(problem)
    for kind, found in by_kind.items():
        if len(found) > per_kind:
            flags = "--deep --json" if kind in _DEEP_KINDS else "--json"
            message = (
                f"{len(found) - per_kind:,} more of the kind '{kind}', {len(found):,} in all. "
                f"`afield check DATA {flags}` lists every one."
            )
            found[per_kind:] = [Problem(kind, "", message)]
    return tuple(problem for shown in by_kind.values() for problem in shown)


def counted(number: int, noun: str) -> str:
    """A number with its noun: '1 image', '1,200 images', '2 classes'."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{number:,} {noun if number == 1 else plural}"
