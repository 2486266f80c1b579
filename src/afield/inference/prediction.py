"""What `predict` returns. Nothing here imports torch."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from afield.inference.inputs import expand_images as expand_images


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one image.

    Attributes:
        confidence: The label's probability, calibrated on source validation.
        path: None for an image that was given in memory.
        novelty: How unlike the training data the image is. 5% of source images are above 1.
        review: Whether the model's decision rule leaves the image to a person.
        columns: The image's row, if a table listed it.
    """

    label: str
    confidence: float
    probabilities: Mapping[str, float] = field(repr=False)
    path: str | None = None
    novelty: float | None = None
    review: bool = False
    columns: Mapping[str, Any] | None = field(default=None, repr=False, kw_only=True)

    def top(self, k: int) -> list[tuple[str, float]]:
        """The `k` likeliest classes with their probabilities, the likeliest first."""
        return heapq.nlargest(k, self.probabilities.items(), key=lambda item: item[1])


class PredictionList(list[Prediction]):
    """Predictions in the order of their images."""
