"""Whether a model does better than guessing, judged by the interval of its balanced accuracy."""

from collections.abc import Iterable, Mapping
from typing import Any

from afield.errors import listing
from afield.metrics.intervals import binomial_interval

VALIDATION = "source validation"
FIELDS = ("accuracy", "balanced_accuracy", "class_accuracy", "images", "interval")
# With a score this high, an interval that reaches chance shows only that the images are few.
_HIGH = 0.9


def at_chance(scores: Mapping[str, Any]) -> dict[str, str]:
    """By domain, a sentence where the model is at chance. `scores` has `Evaluation`'s `FIELDS`."""
    found = {}
    for domain in scores.get("accuracy", ()):
        value, classes = scores["balanced_accuracy"][domain], len(scores["class_accuracy"][domain])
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
