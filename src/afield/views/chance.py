"""Whether a model does better than guessing, judged by the interval of its balanced accuracy."""

from collections.abc import Mapping
from typing import Any

from afield.metrics.intervals import wilson_interval

VALIDATION = "the source validation images"
# With a score this high, an interval that reaches chance shows only that the images are few.
_HIGH = 0.9


def at_chance(scores: Mapping[str, Any]) -> dict[str, str]:
    """By domain, a sentence where the model is at chance. `scores` has `Evaluation`'s fields."""
    found = {}
    for domain in scores.get("accuracy", ()):
        value, classes = scores["balanced_accuracy"][domain], len(scores["class_accuracy"][domain])
        stored = scores.get("interval", {}).get(domain, {}).get("balanced_accuracy")
        low, high = stored or wilson_interval(value, scores["images"][domain])
        if classes > 1 and low <= 1 / classes and value < _HIGH:
            how = "no better" if value <= 1 / classes else "not clearly better"
            found[domain] = (
                f"On {domain} the model is at chance, {how} than always guessing: its balanced "
                f"accuracy is {value:.1%} (95% interval {low:.0%} to {high:.0%}), and guessing "
                f"gets {1 / classes:.1%}."
            )
    return found
