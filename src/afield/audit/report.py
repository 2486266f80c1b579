"""What `check` returns."""

from dataclasses import asdict, dataclass
from typing import Any

from afield.data.problems import Problem, condense, counted
from afield.views.pages import data_frame, html_table

_MOST_DOMAINS_AS_COLUMNS = 8


@dataclass(frozen=True)
class DataReport:
    """The findings of `check`. Counts are of readable images, duplicates included.

    Attributes:
        error: Why the data cannot be trained on, if it cannot.
        reading: How the data was read, in a sentence.
    """

    images: int
    classes: list[str]
    domains: dict[str, dict[str, int]]
    problems: list[Problem]
    error: str | None
    reading: str = ""

    @property
    def totals(self) -> str:
        """The numbers of images, domains, classes and problems, in words."""
        found = counted(len(self.problems), "problem") if self.problems else "No problems"
        verdict = f"{found} found."
        if self.error:
            verdict = "It cannot be trained on." + f" {verdict}" * bool(self.problems)
        return (
            f"{counted(self.images, 'image')}, {counted(len(self.domains), 'domain')}, "
            f"{counted(len(self.classes), 'class')}. {verdict}"
        )

    def count_table(self) -> tuple[list[str], list[list[str]]]:
        """A header and rows, to show: classes by domains, or a row for each of many domains."""
        totals = [sum(counts.values()) for counts in self.domains.values()]
        total = "all" if sum(totals) == self.images else "all labels"
        if len(self.domains) > _MOST_DOMAINS_AS_COLUMNS:
            by_domain = zip(self.domains.items(), totals, strict=True)
            summary = [[name, str(len(counts)), f"{n:,}"] for (name, counts), n in by_domain]
            return ["domain", "classes", "images" if total == "all" else "labels"], summary
        names = dict.fromkeys([*self.classes, *(name for c in self.domains.values() for name in c)])
        rows = [(name, [c.get(name, 0) for c in self.domains.values()]) for name in names]
        return ["class", *self.domains, "all"], [
            [name, *(f"{n:,}" for n in [*row, sum(row)])] for name, row in [*rows, (total, totals)]
        ]

    def to_json(self) -> dict[str, Any]:
        """The document that `check --json` prints."""
        return asdict(self)

    def to_pandas(self, *, problems: bool = False) -> Any:
        """A DataFrame of `domain`, `label` and `images`; or, with `problems`, one of those."""
        if problems:
            rows = [asdict(problem) for problem in self.problems]
            return data_frame(rows, None if rows else ["kind", "path", "message"])
        return data_frame(
            {"domain": domain, "label": label, "images": count}
            for domain, counts in self.domains.items()
            for label, count in counts.items()
        )

    def _repr_html_(self) -> str:
        notes = [self.error, *(problem.message for problem in condense(self.problems, 5))]
        return html_table(f"{self.reading} {self.totals}", *self.count_table(), filter(None, notes))
