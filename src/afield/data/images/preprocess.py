"""From an image to the square of pixels that a model takes outside training."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from afield.data.images.channels import Channels
from afield.data.images.intensity import DEFAULT_INTENSITY
from afield.data.images.read import read_image


@dataclass(frozen=True)
class Preprocessing:
    """From anything that `read_image` takes to size × size × 3 bytes."""

    size: int
    intensity: str = DEFAULT_INTENSITY
    channels: Channels = ()

    def __call__(self, source: Any) -> np.ndarray:
        return np.asarray(resize(self.read(source), self.size))

    def read(self, source: Any, name: str | None = None) -> Image.Image:
        """The decoded image, before it is resized."""
        return read_image(
            source,
            intensity=self.intensity,
            min_size=self.decode_size,
            name=name,
            channels=self.channels,
        )

    @property
    def decode_size(self) -> int:
        """Large photos may be decoded this small, which leaves room for a crop."""
        return 2 * self.size


def resize(image: Image.Image, size: int) -> Image.Image:
    """The whole image, squeezed into a square. Everything but training sees images this way."""
    return image.resize((size, size), Image.Resampling.BILINEAR)
