"""Two ways from a step's images to augmented pixels on the device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from afield.data.loading.augment import AugmentSettings, draw_changes
from afield.data.loading.reader import CatalogueReader
from afield.runtime.tensors import to_device, to_fractions
from afield.seeds import stream
from afield.training.fast.device_augment import augment_batch

_SHARE_OF_FREE_MEMORY = 0.2
_MOST_BYTES_ELSEWHERE = 2**28
_STEPS_BEFORE_KEEPING = 2  # By then the model and its optimizer have taken their memory.
# Smaller crops would need the kept images far larger than the input.
_LEAST_AREA_ON_DEVICE = 0.5


class Sample(NamedTuple):
    """One place in a step's batch."""

    step: int
    source: int
    place: int
    image: int


class Augmenter(Protocol):
    def holds(self, sample: Sample) -> bool:
        """Whether the slot needs no decoding, now or later."""

    def decode(self, sample: Sample) -> Any:
        """The part of the work that threads do. Raises if the image is unreadable."""

    def join(self, samples: Sequence[Sample], decoded: Sequence[Any]) -> Tensor:
        """batch × 3 × size × size in 0 to 1. `decoded` has None for the slots that were held."""


def augments_on_device(settings: AugmentSettings, device: torch.device) -> bool:
    if settings.place == "auto":
        suits = settings.min_area >= _LEAST_AREA_ON_DEVICE and not settings.host_only
        return device.type == "cuda" and suits
    return settings.place == "device"


def _rng(seed: int, sample: Sample) -> np.random.Generator:
    return stream(seed, "augment", sample.step, sample.place)


class HostAugmenter:
    """Pillow decodes and augments each image whenever it is drawn."""

    def __init__(
        self, reader: CatalogueReader, settings: AugmentSettings, seed: int, device: torch.device
    ) -> None:
        self.reader, self.settings, self.seed, self.device = reader, settings, seed, device

    def holds(self, sample: Sample) -> bool:
        return False

    def decode(self, sample: Sample) -> np.ndarray:
        return self.reader.augmented(sample.image, self.settings, _rng(self.seed, sample))

    def join(self, samples: Sequence[Sample], decoded: Sequence[np.ndarray]) -> Tensor:
        return to_fractions(decoded, self.device)


class DeviceAugmenter:
    """Each image is decoded once, kept on the device while there is room, and augmented there.

    The draws are those of `HostPixels`. Whether an image was kept changes nothing but the time.
    """

    def __init__(
        self,
        reader: CatalogueReader,
        settings: AugmentSettings,
        seed: int,
        device: torch.device,
        images: int,
        images_per_step: int,
    ) -> None:
        self.reader, self.settings, self.seed = reader, settings, seed
        self.size = reader.preprocessing.size
        # Each side of a crop is at least `min_area` of the image's, so no crop is enlarged.
        self.side = math.ceil(self.size / max(settings.min_area, _LEAST_AREA_ON_DEVICE))
        self.images, self.images_per_step, self.steps_joined = images, images_per_step, 0
        self._make_room(0, device)
        self.kept: dict[int, tuple[int, tuple[int, int]]] = {}  # Row, and the size as decoded.

    def holds(self, sample: Sample) -> bool:
        return sample.image in self.kept

    def decode(self, sample: Sample) -> tuple[np.ndarray, tuple[int, int]]:
        return self.reader.squeezed(sample.image, self.side, self.settings.min_area)

    def join(
        self,
        samples: Sequence[Sample],
        decoded: Sequence[tuple[np.ndarray, tuple[int, int]] | None],
    ) -> Tensor:
        device, self.steps_joined = self.store.device, self.steps_joined + 1
        if self.steps_joined == _STEPS_BEFORE_KEEPING + 1:
            self._make_room(min(self.images, _spare_bytes(device) // (3 * self.side**2)), device)
        rows, changes, arriving = [], [], {}
        for number, (sample, result) in enumerate(zip(samples, decoded, strict=True)):
            if result is None or self.holds(sample):
                row, whole = self.kept[sample.image]
            else:
                row, whole = self.room + number, result[1]  # These rows last for one step.
                if len(self.kept) < self.room:
                    row = len(self.kept)
                    self.kept[sample.image] = row, whole
                arriving[row] = result[0]
            rows.append(row)
            changes.append(draw_changes(whole, self.settings, _rng(self.seed, sample)))
        if arriving:
            new = to_device(np.stack(list(arriving.values())), device)
            self.store.index_copy_(0, to_device(np.array(list(arriving)), device), new)
        pixels = self.store.index_select(0, to_device(np.array(rows), device))
        return augment_batch(pixels, changes, self.size, self.settings.min_area)

    def _make_room(self, images: int, device: torch.device) -> None:
        self.room = images
        shape = images + self.images_per_step, self.side, self.side, 3
        self.store = torch.empty(shape, dtype=torch.uint8, device=device)


def _spare_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(_SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0])
    return _MOST_BYTES_ELSEWHERE
