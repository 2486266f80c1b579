"""Decoded training images, kept on the device that trains."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from afield.config.sizes import ImageSize, area, height_width
from afield.runtime.tensors import to_device

_FRACTION_OF_FREE_MEMORY = 0.2
_MOST_BYTES_WITHOUT_CUDA = 2**28
_STEPS_BEFORE_KEEPING = 2  # By then the model and its optimizer have taken their memory.

Resized = tuple[np.ndarray, float]  # An image at the stored size, and its aspect ratio before.


class ImageStore:
    """Keeps images while there is room. Whether one was kept changes nothing but the time."""

    def __init__(
        self, size: ImageSize, most_images: int, per_step: int, device: torch.device
    ) -> None:
        self.size, self.most_images, self.per_step = size, most_images, per_step
        self._rows: dict[int, int] = {}
        self._steps = 0
        self._allocate(0, device)

    def __contains__(self, image: int) -> bool:
        return image in self._rows

    def gather(
        self, images: Sequence[int], new: Mapping[int, Resized]
    ) -> tuple[Tensor, np.ndarray]:
        """The pixels and aspect ratios of a step's `images`, which are kept or else in `new`."""
        device, self._steps = self._pixels.device, self._steps + 1
        if self._steps == _STEPS_BEFORE_KEEPING + 1:
            fitting = _spare_bytes(device) // (3 * area(self.size))
            self._allocate(min(self.most_images, fitting), device)
        arriving: dict[int, int] = {}
        for image in dict.fromkeys(each for each in images if each not in self._rows):
            if len(self._rows) < self._room:
                arriving[image] = self._rows[image] = len(self._rows)
            else:  # The rows beyond the room last for one step.
                arriving[image] = self._room + len(arriving)
        if arriving:
            pixels, aspects = map(np.array, zip(*(new[x] for x in arriving), strict=True))
            rows = np.array(list(arriving.values()))
            self._aspects[rows] = aspects
            self._pixels.index_copy_(0, to_device(rows, device), to_device(pixels, device))
        rows = np.array([arriving[x] if x in arriving else self._rows[x] for x in images])
        return self._pixels.index_select(0, to_device(rows, device)), self._aspects[rows]

    def _allocate(self, room: int, device: torch.device) -> None:
        self._room, rows = room, room + self.per_step
        self._pixels = torch.empty(
            rows, *height_width(self.size), 3, dtype=torch.uint8, device=device
        )
        self._aspects = np.empty(rows)


def _spare_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(_FRACTION_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0])
    return _MOST_BYTES_WITHOUT_CUDA
