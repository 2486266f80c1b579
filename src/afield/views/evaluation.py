"""The page of `afield evaluate`, with its curves and the pictures of its mistakes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from afield.errors import AfieldError
from afield.inference.features import FeatureTable
from afield.inference.locate import model_name
from afield.inference.predictor import Predictor
from afield.metrics.decision import DecisionRule
from afield.metrics.predictions import Predictions
from afield.views.boxes import boxed_image
from afield.views.charts import PALETTE, confusion_chart
from afield.views.pages import image_url, render_page, thumbnail_url

_MOST_DOMAINS_IN_FULL, _MOST_CURVES, _MOST_POINTS = 8, 8, 200
_MOST_PICTURES, _MOST_PICTURES_IN_A_CELL, _PICTURE_SIDE = 300, 12, 320
_BOXED_SIDE = 480


def evaluation_page(
    scores: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    model: Predictor,
    table: FeatureTable,
    private: np.ndarray,
) -> str:
    """`scores` and `rows` are an `Evaluation`'s, and the `private` rows of `table` get no picture.

    The hardest domains are shown in full.
    """
    how, parts = replace(model.preprocessing, size=_PICTURE_SIDE), table.by_domain()
    hardest = sorted(parts, key=scores["balanced_accuracy"].get)[:_MOST_DOMAINS_IN_FULL]

    def pictured(place: int) -> list[dict[str, Any]]:
        with suppress(AfieldError):  # The file may have gone since it was scored.
            source = table.catalogue.source(int(table.ids[place]))
            if table.boxes is None:
                picture = thumbnail_url(how.read(source), _PICTURE_SIDE)
            else:
                picture = image_url(
                    boxed_image(source, how, table.boxes[place], _BOXED_SIDE), "jpeg"
                )
            name = Path(rows[place]["path"]).name
            return [{**rows[place], "name": name, "picture": picture}]
        return []

    details = {}
    for number, domain in enumerate(hardest):
        predictions, cells = parts[domain].predictions(), _mistakes(rows, domain)
        budget = _MOST_PICTURES // len(hardest)
        each = min(max(budget // max(len(cells), 1), 1), _MOST_PICTURES_IN_A_CELL)
        mistakes = {
            pair: {
                "anchor": f"mistakes-{number}-{rank}",
                "count": len(places),
                "hidden": private[places].any(),
                "shown": [row for x in places[~private[places]][:each] for row in pictured(x)],
            }
            for rank, (pair, places) in enumerate(cells[:budget])
        }
        charts = domain_charts(scores, domain, predictions, model.classes, model.rule)
        details[domain] = charts | {"mistakes": mistakes}
    name = model_name(model.path)
    return render_page("acceptance.html", name=name, model=model, scores=scores, details=details)


def _mistakes(rows: Sequence[Mapping[str, Any]], domain: str) -> list[tuple[Any, np.ndarray]]:
    """Each pair of a true and a wrong class, largest first, with its rows, most confident first."""
    wrong = (i for i, row in enumerate(rows) if row["domain"] == domain and not row["correct"])
    cells = defaultdict(list)
    for place in sorted(wrong, key=lambda place: -rows[place]["confidence"]):
        cells[rows[place]["truth"], rows[place]["label"]].append(place)
    return sorted(((pair, np.array(x)) for pair, x in cells.items()), key=lambda x: -len(x[1]))


def domain_charts(
    scores: Mapping[str, Any],
    domain: str,
    predictions: Predictions,
    classes: Sequence[str],
    rule: DecisionRule | None = None,
) -> dict[str, Any]:
    probabilities = np.nan_to_num(predictions.probabilities)
    if predictions.present is not None:
        return {"roc": _roc(scores["by_class"][domain], predictions.labels, probabilities, classes)}
    cells = scores["confusion"][domain].items()
    return {
        "confusion": confusion_chart((t, a, n) for t, row in cells for a, n in row.items()),
        "roc": _roc(scores["by_class"][domain], predictions.labels, probabilities, classes),
        "coverage": _coverage(scores, domain, predictions.labels, probabilities, classes, rule),
    }


def _roc(
    by_class: Mapping[str, Any],
    truth: np.ndarray,
    probabilities: np.ndarray,
    classes: Sequence[str],
) -> list[dict[str, Any]]:
    """A curve for each of the hardest classes, with a dot where the model works."""
    from sklearn.metrics import roc_curve

    ranked = sorted((x["auroc"], name) for name, x in by_class.items() if x["auroc"] is not None)
    curves = []
    for (area, name), colour in zip(ranked[:_MOST_CURVES], PALETTE, strict=False):
        label, own = classes.index(name), by_class[name]
        marks = truth == label if truth.ndim == 1 else truth[:, label]
        false, true, _ = roc_curve(marks[marks >= 0], probabilities[marks >= 0, label])
        curves.append(
            {
                "title": f"{name}: {area:.1%}",
                "colour": colour,
                "points": _thinned(false, true),
                "dot": (1 - own["specificity"], own["sensitivity"]),
            }
        )
    return curves


def _coverage(
    scores: Mapping[str, Any],
    domain: str,
    truth: np.ndarray,
    probabilities: np.ndarray,
    classes: Sequence[str],
    rule: DecisionRule | None,
) -> dict[str, Any]:
    """The error on the most confident images, by their fraction. `top` ends the vertical axis."""
    labels = (rule or DecisionRule()).apply(probabilities, classes).labels
    order = np.argsort(-probabilities[np.arange(len(labels)), labels], kind="stable")
    kept = np.arange(1, len(order) + 1)
    errors = np.cumsum((labels != truth)[order]) / kept
    top = next(
        end for end in (0.02, 0.05, 0.1, 0.2, 0.5, 1) if end >= errors[len(kept) // 20 :].max()
    )
    review = scores["review"][domain] or {"share": 0, "error": errors[-1]}
    curve = {
        "title": None,
        "colour": PALETTE[1],
        "points": _thinned(kept / len(kept), np.minimum(errors / top, 1)),
        "dot": (1 - review["share"], min((review["error"] or 0) / top, 1)),
    }
    return {"curves": [curve], "top": top}


def _thinned(x: np.ndarray, y: np.ndarray) -> list[tuple[float, float]]:
    kept = np.unique(np.linspace(0, len(x) - 1, _MOST_POINTS).round().astype(int))
    return list(zip(x[kept].tolist(), y[kept].tolist(), strict=True))
