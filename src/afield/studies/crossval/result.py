"""The result of a cross-validation."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from afield.runs.result import Run
from afield.views.outcomes import headline, score_cells
from afield.views.pages import data_frame, html_table
from afield.views.warnings import at_chance

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 1
ALL_FOLDS = "all folds"


@dataclass(frozen=True)
class CrossValidation:
    """The result of a cross-validation. With `kfold`, what is held out is "fold 1" and so on.

    Attributes:
        holdout_interval: 95% intervals, over a domain's groups or images.
        mean_interval: Over the domains, or None if they are too few to bound it. With `kfold`, it
            is that of all folds together.
        model: The run on all the data, whose id is `model_id`.
        adapted_accuracy: If it was asked for. Nothing else depends on it.
        scores: The fields of `Evaluation`. With `kfold`, they have "all folds" too.
        robustness: The balanced accuracy on held-out images under each kind of corruption.
        warnings: Reasons not to take the figures at face value.
    """

    holdout_accuracy: dict[str, float]
    holdout_interval: dict[str, tuple[float, float]]
    mean: float
    mean_interval: tuple[float, float] | None
    worst: float
    worst_domain: str
    folds: list[list[str]]
    backbone: str
    pretraining: str
    model: str | None
    adapted_accuracy: dict[str, float] | None = None
    adapted_mean: float | None = None
    kfold: int | None = None
    scores: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    robustness: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)
    model_id: str | None = None

    @property
    def at_chance(self) -> list[str]:
        """The held-out domains, or "all folds", where the model is not clearly above chance."""
        return [name for name in at_chance(self.scores) if not self.kfold or name == ALL_FOLDS]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self), "at_chance": self.at_chance}

    def to_pandas(self) -> "pandas.DataFrame":
        """A DataFrame with a row for each domain or fold that was held out."""
        return data_frame(self._rows()).set_index("holdout")

    def _repr_html_(self) -> str:
        summary = f"Mean {self.mean:.1%}; worst {self.worst:.1%} ({self.worst_domain})."
        header = "held out", "images", *headline(self.scores).values()
        return html_table(summary, header, score_cells(self.scores), self.warnings)

    def _rows(self) -> list[dict[str, Any]]:
        columns = {key: self.scores.get(key, {}) for key in ("images", *headline(self.scores))}
        columns["accuracy"] = self.holdout_accuracy
        if self.adapted_accuracy:
            columns["adapted_accuracy"] = self.adapted_accuracy
        return [
            {"holdout": name} | {key: column.get(name) for key, column in columns.items()}
            for name in self.holdout_accuracy
        ]


def training_warnings(runs: Mapping[str, Run]) -> list[str]:
    """Those of each run, after its name."""
    return [
        f"{name}: {warning}"
        for name, run in runs.items()
        for warning in run.summary.get("training_warnings", ())
    ]
