"""Warnings about a misleading accuracy: a majority-class baseline, or collapsed predictions."""

from collections.abc import Mapping
from typing import Any

from afield.metrics.intervals import wilson_interval

# Predictions have collapsed when this fraction of the other classes' images get one label.
_COLLAPSED = 2 / 3


def holdout_warnings(summary: Mapping[str, Any]) -> list[str]:
    """Warnings about each held-out domain of a run's summary."""
    found = []
    for domain, accuracy in summary["holdout_accuracy"].items():
        truth = summary["holdout_commonest_class"][domain]
        answer = summary["holdout_commonest_answer"][domain]
        low, _ = wilson_interval(accuracy, summary["holdout_images"][domain])
        if low <= truth["share"] < 1:
            how = "no better" if accuracy <= truth["share"] else "not clearly better"
            found.append(
                f"On {domain} the model is {how} than always guessing '{truth['label']}', "
                f"which gets {truth['share']:.1%}."
            )
        if answer["share_of_other_classes"] >= _COLLAPSED:
            found.append(
                f"On {domain} its answers collapse onto one class: {answer['share']:.0%} of the "
                f"images are called '{answer['label']}'."
            )
    return found
