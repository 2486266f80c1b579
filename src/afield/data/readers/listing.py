"""What every reader returns."""

from dataclasses import dataclass, field

from afield.data.catalogue import Entry, GroupKind
from afield.data.problems import Problem
from afield.data.stores import Store


@dataclass
class Listing:
    """Images with their labels as they were found. `reading` has the clauses that say how."""

    entries: list[Entry]
    store: Store
    reading: list[str]
    problems: list[Problem] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # The keys of images with a blank label.
    group_kind: GroupKind = ""
    group_source: str = ""
    multi_label: bool = False

    def note_groups(self, kind: GroupKind, source: str) -> None:
        """Record where groups came from. Of several kinds, the first counts."""
        self.group_kind = self.group_kind or kind
        if source not in self.group_source:
            self.group_source = " and ".join(filter(None, (self.group_source, source)))

    @property
    def sentence(self) -> str:
        """How the data was read."""
        return f"Read {'; '.join(self.reading)}."
