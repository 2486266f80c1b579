"""A finished run, as programs see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afield.errors import AfieldError
from afield.files import read_json_object
from afield.run_folder import RunFolder

if TYPE_CHECKING:
    from afield.inference.classifier import Classifier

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

    def load(self, **options: Any) -> "Classifier":
        """The run's model. `options` are those of `afield.load`."""
        from afield.inference.classifier import load

        return load(self.path, **options)

    def __fspath__(self) -> str:
        return str(self.path)
