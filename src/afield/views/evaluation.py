"""The page of `afield evaluate`, with ROC curves and error against coverage."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from afield.metrics.decision import DecisionRule
from afield.metrics.predictions import Predictions
from afield.targets import Target
from afield.views.charts import PALETTE, confusion_chart
from afield.views.pages import render_page

_MOST_DOMAINS_IN_FULL, _MOST_CURVES, _MOST_POINTS = 8, 8, 200


def evaluation_page(
    name: str,
    scores: Mapping[str, Any],
    predictions: Mapping[str, Predictions],
    classes: Sequence[str],
    sources: Sequence[str],
    rule: DecisionRule | None,
) -> str:
    """`scores` is an `Evaluation` as JSON. The hardest domains are shown in full."""
    hardest = sorted(predictions, key=scores["balanced_accuracy"].get)[:_MOST_DOMAINS_IN_FULL]
    details = {
        domain: domain_charts(scores, domain, predictions[domain], classes, rule)
        for domain in hardest
    }
    return render_page(
        "evaluation.html", name=name, scores=scores, details=details, sources=sources, rule=rule
    )


def domain_charts(
    scores: Mapping[str, Any],
    domain: str,
    predictions: Predictions,
    classes: Sequence[str],
    rule: DecisionRule | None = None,
) -> dict[str, Any]:
    probabilities = np.nan_to_num(Target().probabilities(predictions.logits))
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
        false, true, _ = roc_curve(truth == label, probabilities[:, label])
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
