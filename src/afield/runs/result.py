"""A finished run, as programs see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afield.errors import AfieldError
from afield.files import read_json_object
from afield.storage.run_folder import RunFolder
from afield.views.pages import data_frame, html_table
from afield.views.warnings import chance_warnings

if TYPE_CHECKING:
    from afield.inference.predictor import Predictor

_FIXED_KEYS = ("classes", "sources", "validation_accuracy", "holdout_accuracy", "seconds")


@dataclass(frozen=True)
class Run:
    """A finished run, usable as the path of its folder. `summary` is all of summary.json."""

    path: Path
    classes: list[str]
    sources: list[str]
    validation_accuracy: float | None
    holdout_accuracy: dict[str, float]
    seconds: float
    summary: dict[str, Any] = field(repr=False)

    @classmethod
    def read(cls, folder: RunFolder) -> "Run":
        summary = read_json_object(folder.summary)
        if lacking := [key for key in _FIXED_KEYS if key not in summary]:
            raise AfieldError(f"{folder.summary} is damaged: it has no '{lacking[0]}'.")
        return cls(folder.path, summary=summary, **{key: summary[key] for key in _FIXED_KEYS})

    def load(self, **options: Any) -> "Predictor":
        """The run's model. `options` are those of `afield.load`."""
        from afield.inference.open import load

        return load(self.path, **options)

    def to_pandas(self) -> Any:
        """A DataFrame of `domain`, `role` (source or holdout), `accuracy` and `balanced_accuracy`.

        A source's accuracy is on its validation images.
        """
        return data_frame(self._rows(), ["domain", "role", "accuracy", "balanced_accuracy"])

    def _repr_html_(self) -> str:
        rows = (
            [name, role, *("–" if x is None else f"{x:.1%}" for x in scores)]
            for name, role, *scores in self._rows()
        )
        caption = (
            f"{self.path}: {self.summary.get('backbone')}, {len(self.classes)} classes, "
            f"{self.seconds:,.0f} s. Sources are scored on their validation images."
        )
        notes = [*chance_warnings(self.summary).values()]
        notes += (problem["message"] for problem in self.summary.get("problems", ()))
        return html_table(caption, ["domain", "role", "accuracy", "balanced"], rows, notes)

    def _rows(self) -> list[tuple[str, str, float | None, float | None]]:
        on_sources = self.summary.get("source_accuracy") or {}
        balanced = self.summary.get("holdout_balanced_accuracy") or {}
        scores = [(name, "source", on_sources.get(name)) for name in self.sources]
        scores += [(name, "holdout", score) for name, score in self.holdout_accuracy.items()]
        return [(name, role, score, balanced.get(name)) for name, role, score in scores]

    def __fspath__(self) -> str:
        return str(self.path)
