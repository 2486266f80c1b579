"""Noticing training that has destroyed the model while every number stayed finite."""

import math

from afield.training.history import DivergedError

_STANDARD_ERRORS = 3


class CollapsedError(DivergedError):
    """Training has left the model far worse on the sources than it began."""


def require_no_collapse(before: float, after: float, images: int, classes: int) -> None:
    """Raise if validation accuracy fell over half of the way to chance, and by more than noise."""
    fall, mean = before - after, (before + after) / 2
    noise = _STANDARD_ERRORS * math.sqrt(2 * mean * (1 - mean) / images)
    if fall > max(noise, (before - 1 / classes) / 2):
        raise CollapsedError(
            f"Training diverged: validation accuracy on {images:,} source images fell from "
            f"{before:.1%} before it to {after:.1%}."
        )
