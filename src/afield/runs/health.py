"""What a finished run must say about itself: that it diverged, or left images unscored."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from afield.errors import AfieldError, listing
from afield.metrics.predictions import Predictions

# Guessing has a cross-entropy of ln(classes). No sound model comes near this many times as much.
_DIVERGED_LOSS = 20


def training_warnings(
    records: Sequence[Mapping[str, Any]],
    validation: Mapping[str, Predictions],
    classes: Sequence[str],
    advice: str,
) -> list[str]:
    """Warnings that training diverged, or that the model predicts one class for every image."""
    found, limit = [], _DIVERGED_LOSS * math.log(max(len(classes), 2))
    if blown := next((each for each in records if (each["validation_loss"] or 0) > limit), None):
        found.append(
            f"Training diverged: the validation loss was {blown['validation_loss']:.3g} at step "
            f"{blown['step']:,}. {advice}"
        )
    if validation:
        joined = Predictions.join(validation.values())
        predicted = np.unique(joined.predicted)
        if len(predicted) == 1 < len(np.unique(joined.labels)):
            found.append(
                f"The model calls all {len(joined.labels):,} source validation images "
                f"'{classes[predicted[0]]}': training collapsed, or was too short."
            )
    return found


def unscored_images(
    wanted: Mapping[str, np.ndarray], scored: Mapping[str, Predictions]
) -> dict[str, int]:
    """By held-out domain, how many images could not be read. Over half of one is an error."""
    counts = {
        domain: len(indices) - (len(scored[domain].labels) if domain in scored else 0)
        for domain, indices in wanted.items()
    }
    if lost := [domain for domain, count in counts.items() if 2 * count > len(wanted[domain])]:
        parts = (f"{counts[name]:,} of the {len(wanted[name]):,} of '{name}'" for name in lost)
        raise AfieldError(
            f"Held-out images can no longer be read: {listing(parts)}. "
            "Put them back and give the same command again: the training is kept."
        )
    return {domain: count for domain, count in counts.items() if count}
