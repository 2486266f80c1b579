"""The phases into which a method divides its run."""

from bisect import bisect_right
from dataclasses import dataclass

from afield.methods.contract import Method


@dataclass(frozen=True)
class Phases:
    """The first step of each phase, and the run's length."""

    starts: tuple[int, ...]
    steps: int

    @classmethod
    def of(cls, method: Method, steps: int) -> "Phases":
        return cls((0, *sorted({step for step in method.phases() if 0 < step < steps})), steps)

    @property
    def last(self) -> int:
        """The first step of the last phase."""
        return self.starts[-1]

    def position(self, step: int) -> tuple[int, int]:
        """The step's number within its phase, and that phase's length."""
        number = bisect_right(self.starts, step)
        start, end = (*self.starts, self.steps)[number - 1 : number + 1]
        return step - start, end - start

    def counts(self, done: int) -> bool:
        """Whether the weights after `done` steps may be averaged and selected."""
        return done > self.last or not self.last
