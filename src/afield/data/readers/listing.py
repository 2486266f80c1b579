"""What every reader returns."""

from dataclasses import dataclass, field

from afield.data.catalogue import Entry
from afield.data.problems import Problem
from afield.data.stores import Store


@dataclass
class Listing:
    """Images with their labels as they were found. `reading` has the clauses that say how."""

    entries: list[Entry]
    store: Store
    reading: list[str]
    problems: list[Problem] = field(default_factory=list)

    @property
    def sentence(self) -> str:
        """How the data was read."""
        return f"Read {'; '.join(self.reading)}."
