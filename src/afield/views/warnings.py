"""Warnings about a misleading accuracy, the same in the terminal, in JSON and on the pages."""

from collections.abc import Iterable, Mapping
from typing import Any

from afield.errors import listing
from afield.metrics.intervals import binomial_interval

# Predictions have collapsed when this fraction of the other classes' images get one label.
_COLLAPSED = 2 / 3
VALIDATION = "source validation"
FIELDS = (
    "accuracy",
    "balanced_accuracy",
    "class_accuracy",
    "images",
    "interval",
    "average_precision",
)
# With a score this high, an interval that reaches chance shows only that the images are few.
_HIGH = 0.9


def at_chance(scores: Mapping[str, Any]) -> dict[str, str]:
    """By domain, a sentence where the model is at chance. `scores` has `Evaluation`'s `FIELDS`."""
    found = {}
    for domain in scores.get("accuracy", ()):
        value, classes = scores["balanced_accuracy"][domain], len(scores["class_accuracy"][domain])
        classes = 2 if "average_precision" in scores else classes  # A label is there or not.
        stored = scores.get("interval", {}).get(domain, {}).get("balanced_accuracy")
        low, high = stored or binomial_interval(value, scores["images"][domain])
        if classes > 1 and low <= 1 / classes and value < _HIGH:
            how = "is at chance, no" if value <= 1 / classes else "may be at chance, not clearly"
            found[domain] = (
                f"On {domain} the model {how} better than always guessing: its balanced accuracy "
                f"is {value:.1%} (95% interval {low:.0%} to {high:.0%}), and guessing gets "
                f"{1 / classes:.1%}."
            )
    return found


def verdict(domains: Iterable[str]) -> str:
    """What a command ends with, in place of a next step."""
    return f"This model is not shown to be better than chance on {listing(domains)}."


def holdout_scores(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Evaluation` in a run's summary. Older runs lack the newer ones."""
    return {
        key.removeprefix("holdout_"): value
        for key, value in summary.items()
        if key.startswith("holdout_") and isinstance(value, Mapping)
    }


def accuracy_interval(summary: Mapping[str, Any], domain: str) -> tuple[float, float]:
    """That of a held-out domain."""
    return _accuracy_interval(holdout_scores(summary), domain)


def _accuracy_interval(scores: Mapping[str, Any], domain: str) -> tuple[float, float]:
    """Older runs store none, and a single group is a single observation."""
    stored = scores.get("interval", {}).get(domain)
    count = 1 if stored else scores["images"][domain]
    low, high = (stored or {}).get("accuracy") or binomial_interval(
        scores["accuracy"][domain], count
    )
    return low, high


def holdout_warnings(summary: Mapping[str, Any]) -> list[str]:
    """Warnings about a run's training, its validation, and each of its held-out domains."""
    return [
        *summary.get("training_warnings", ()),
        *at_chance(summary.get("validation_scores", {})).values(),
        *score_warnings(holdout_scores(summary)),
    ]


def chance_warnings(summary: Mapping[str, Any]) -> dict[str, str]:
    """Where a run is at chance, among its validation images and held-out domains."""
    return at_chance(summary.get("validation_scores", {})) | at_chance(holdout_scores(summary))


def score_warnings(scores: Mapping[str, Any]) -> list[str]:
    """Warnings about each domain, from the fields of `Evaluation` and the `unscored` images."""
    found, guessing = [], at_chance(scores)
    for domain, accuracy in scores["accuracy"].items():
        truth, top = scores["commonest_class"][domain], scores["commonest_answer"][domain]
        images = scores["images"][domain]
        if unscored := scores.get("unscored", {}).get(domain):
            found.append(
                f"On {domain} only {images:,} of {images + unscored:,} images were scored: the "
                "others could not be read."
            )
        if domain in guessing:
            found.append(guessing[domain])
        elif "average_precision" in scores:
            continue  # With rare labels, always giving none has every label right on most images.
        elif _accuracy_interval(scores, domain)[0] <= truth["share"] < 1:
            how = "no better" if accuracy <= truth["share"] else "not clearly better"
            found.append(
                f"On {domain} the model is {how} than always guessing '{truth['label']}', "
                f"which gets {truth['share']:.1%}."
            )
        if top["share_of_other_classes"] >= _COLLAPSED:
            found.append(
                f"On {domain} its predictions collapse onto one class: {top['share']:.0%} of the "
                f"images are predicted as '{top['label']}'."
            )
    return found
