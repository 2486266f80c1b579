"""What `predict` takes and what it returns. Nothing here imports torch."""

import heapq
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from PIL import Image

from afield.data.readers.walk import find_images
from afield.errors import AfieldError


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one image.

    Attributes:
        confidence: The label's probability, calibrated on source validation.
        path: None for an image that was given in memory.
        novelty: How unlike the training data the image is. 5% of source images are above 1.
    """

    label: str
    confidence: float
    probabilities: Mapping[str, float] = field(repr=False)
    path: str | None = None
    novelty: float | None = None

    def top(self, k: int) -> list[tuple[str, float]]:
        """The `k` likeliest classes with their probabilities, the likeliest first."""
        return heapq.nlargest(k, self.probabilities.items(), key=lambda item: item[1])


def expand_images(images: Any) -> Iterator[Any]:
    """Each image of what `predict` takes. Files come as paths."""
    is_one = getattr(images, "ndim", 4) < 4 or hasattr(images, "read")
    if is_one or isinstance(images, str | bytes | os.PathLike | Image.Image):
        images = [images]
    if not isinstance(images, Iterable):
        raise AfieldError(f"Expected images or their paths, not {type(images).__name__}.")
    return chain.from_iterable(
        find_images([image]) if isinstance(image, str | os.PathLike) else [image]
        for image in images
    )
