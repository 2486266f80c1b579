"""What `predict` returns. Nothing here imports torch."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

from afield.data.names import SEVERAL
from afield.errors import import_extra

if TYPE_CHECKING:
    import pandas

_SHOWN = 20


class TileBox(NamedTuple):
    """A tile in the upright image's own pixels, and the probability that it alone gives `label`."""

    left: int
    top: int
    right: int
    bottom: int
    label: str
    confidence: float


def boxes_cell(boxes: Iterable[TileBox]) -> str:
    """Boxes as one cell of a table."""
    return SEVERAL.join(" ".join(map(str, box[:4])) for box in boxes)


@dataclass(frozen=True)
class Prediction:
    """A model's prediction for one image.

    Attributes:
        confidence: The label's probability, calibrated on source validation.
        path: None for an image that was given in memory.
        novelty: How unlike the training data the image is. 5% of source images are above 1,
            or after `adapt`, 5% of the site's.
        review: Whether the model's decision rule leaves the image to a person.
        columns: The image's row, if a table listed it.
        labels: From a multi-label model, all that reach their thresholds, which may be none.
            `label` is then the likeliest of them or, without any, the likeliest of all.
        unknown: Whether the image is of no class. None without the rule of `calibrate --unknown`.
        boxes: From a tiled model, up to eight tiles that speak for its label or labels, the
            strongest first. The background class, such as "good", has none.
    """

    label: str
    confidence: float
    probabilities: Mapping[str, float] = field(repr=False)
    path: str | None = None
    novelty: float | None = None
    review: bool = False
    columns: Mapping[str, Any] | None = field(default=None, repr=False, kw_only=True)
    labels: list[str] | None = field(default=None, kw_only=True)
    unknown: bool | None = field(default=None, kw_only=True)
    boxes: tuple[TileBox, ...] | None = field(default=None, kw_only=True)

    def top(self, k: int) -> list[tuple[str, float]]:
        """The `k` likeliest classes with their probabilities, the likeliest first."""
        return heapq.nlargest(k, self.probabilities.items(), key=lambda item: item[1])


@dataclass(frozen=True)
class RowFormat:
    """What a row of predictions holds beside `path`, `label` and `confidence`.

    Attributes:
        top: How many of the likeliest classes.
        carried: The names of the columns of the tables that listed the images. One that has the
            name of a predicted column, such as `label`, gets `given_` in front.
        model_id: Of the model that predicted, for every row.
    """

    top: int | None = None
    novelty: bool = False
    probabilities: bool = False
    review: bool = False
    carried: Sequence[str] = ()
    model_id: str | None = None

    def nested(self, prediction: Prediction) -> dict[str, Any]:
        """The row for JSON."""
        row = self._first(prediction)
        if self.top:
            row["top"] = [{"label": name, "confidence": p} for name, p in prediction.top(self.top)]
        row |= self._flags(prediction)
        if prediction.boxes is not None:
            row["boxes"] = [box._asdict() for box in prediction.boxes]
        if self.probabilities:
            row["probabilities"] = dict(prediction.probabilities)
        return self._with_carried(row, prediction)

    def flat(self, prediction: Prediction) -> dict[str, Any]:
        """The row for a table. The runners-up follow the label, which a rule may have chosen."""
        row = self._first(prediction)
        if prediction.labels is not None:
            row["labels"] = SEVERAL.join(prediction.labels)
        if self.top:
            others = [each for each in prediction.top(self.top) if each[0] != prediction.label]
            for rank, (name, p) in enumerate(others[: self.top - 1], start=2):
                row |= {f"label_{rank}": name, f"confidence_{rank}": p}
        row |= self._flags(prediction)
        if prediction.boxes is not None:
            row["boxes"] = boxes_cell(prediction.boxes)
        if self.probabilities:
            row |= {f"probability_{name}": p for name, p in prediction.probabilities.items()}
        return self._with_carried(row, prediction)

    def _first(self, prediction: Prediction) -> dict[str, Any]:
        return {
            "path": prediction.path,
            "label": prediction.label,
            "confidence": prediction.confidence,
            **({} if prediction.labels is None else {"labels": prediction.labels}),
            **({} if prediction.unknown is None else {"unknown": prediction.unknown}),
        }

    def _flags(self, prediction: Prediction) -> dict[str, Any]:
        return {
            name: getattr(prediction, name) for name in ("review", "novelty") if getattr(self, name)
        }

    def _with_carried(self, row: dict[str, Any], prediction: Prediction) -> dict[str, Any]:
        if self.model_id:
            row["model_id"] = self.model_id
        if not self.carried:
            return row
        # Spreadsheets and SQL take `Label` for `label`.
        predicted, given = {name.casefold() for name in row}, prediction.columns or {}
        for name in self.carried:
            free = name
            while free.casefold() in predicted or (free != name and free in self.carried):
                free = f"given_{free}"
            row[free] = given.get(name)
        return row


class PredictionList(list[Prediction]):
    """Predictions in the order of their images. A notebook shows the first ones as a table."""

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each image, with every probability, and its table's columns and index."""
        pandas = import_extra("pandas", "to_pandas()", "tables")
        how = self._format(probabilities=True)
        index = [getattr(each.columns, "index", None) for each in self]
        rows = [how.flat(each) for each in self]
        if not rows:
            return pandas.DataFrame(columns=["path", "label", "confidence"])
        is_indexed = all(label is not None for label in index)
        return pandas.DataFrame(rows, pandas.Index(index) if is_indexed else None)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Iterable[Any]) -> str:
            texts = (f"{x:.3f}" if isinstance(x, float) else str(x) for x in cells)
            return "<tr>" + "".join(f"<{tag}>{escape(x)}</{tag}>" for x in texts) + "</tr>"

        rows = list(map(self._format(probabilities=False).flat, self[:_SHOWN]))
        lines = [line("th", row) for row in rows[:1]] + [line("td", row.values()) for row in rows]
        return f"<table>{''.join(lines)}</table><p>{len(self):,} prediction(s)</p>"

    def _format(self, probabilities: bool) -> RowFormat:
        carried = dict.fromkeys(name for each in self for name in each.columns or ())
        return RowFormat(None, True, probabilities, True, list(carried))
