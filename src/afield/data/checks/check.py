"""`afield check`: what is in the data, and what is wrong with it."""

from dataclasses import asdict, dataclass
from typing import Any

from afield.data.checks.screening import Screener, why_unusable
from afield.data.open import DataSource, open_data
from afield.data.problems import Problem
from afield.data.settings import data_settings
from afield.options import Assignments


@dataclass(frozen=True)
class DataReport:
    """The findings of `check`. Counts are of readable images, duplicates included."""

    images: int
    classes: list[str]
    domains: dict[str, dict[str, int]]
    problems: list[Problem]
    error: str | None  # Why the data cannot be trained on, if it cannot.

    def to_json(self) -> dict[str, Any]:
        """The document that `check --json` prints."""
        return asdict(self)


def check(data: DataSource, *, set: Assignments = None) -> DataReport:
    """Decode every image, count them by domain and class, and list the problems.

    `set` holds `data.*` settings, as {"data.label_column": "dx"} or ["data.label_column=dx"].
    """
    settings = data_settings(set, "a check")
    listed = open_data(data, settings)
    screening = Screener(listed, decode_all=True).examine(settings, listed.domains)
    catalogue = screening.catalogue
    counts = catalogue.counts()
    classes = [name for name, column in zip(listed.classes, counts.T, strict=True) if column.any()]
    domains = {
        domain: {name: count for name, count in zip(listed.classes, row, strict=True) if count}
        for domain, row in zip(listed.domains, counts.tolist(), strict=True)
    }
    error = why_unusable(screening, settings)
    if error is None and len(classes) < 2:
        error = (
            f"The data has only the class '{classes[0]}', and training needs two. "
            "Give the folder that holds the domains, or add a class."
        )
    return DataReport(len(catalogue), classes, domains, list(screening.problems), error)
