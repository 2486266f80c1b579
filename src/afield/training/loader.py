"""From catalogued images to tensors on the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, tee
from typing import Any

import numpy as np
import torch
from torch import Tensor

from afield.data.images.read import UnreadableImageError
from afield.data.loading.augment import AugmentSettings
from afield.data.loading.reader import CatalogueReader, default_threads, map_batches, or_error
from afield.data.loading.sampling import Sampler
from afield.errors import AfieldError
from afield.methods.contract import Batch
from afield.models.spec import BackboneSpec
from afield.runtime.distributed import Team
from afield.runtime.tensors import to_device
from afield.seeds import stream
from afield.training.augmenters import (
    DevicePixels,
    HostPixels,
    Pixels,
    Slot,
    augments_on_device,
    to_fractions,
)
from afield.training.feature_memory import Shelf

_SUBSTITUTES_TRIED = 100


def to_input(pixels: Sequence[np.ndarray], spec: BackboneSpec, device: torch.device) -> Tensor:
    """Normalised images from height × width × 3 bytes."""
    return _normalise(to_fractions(pixels, device), spec)


def _normalise(images: Tensor, spec: BackboneSpec) -> Tensor:
    statistics = np.array([spec.mean, spec.std], np.float32)
    mean, std = to_device(statistics, images.device).view(2, 3, 1, 1)
    return images.sub_(mean).div_(std)


def batches_ahead(device: torch.device) -> int:
    """On a CPU, decoding in the background would only take cores from the model."""
    return 0 if device.type == "cpu" else 2


@dataclass
class Feed:
    """`labels` has each catalogued image's class in the head, or −1.

    `shelf` is for a backbone that does not change: scoring takes its features from there.
    """

    reader: CatalogueReader
    labels: np.ndarray
    spec: BackboneSpec
    device: torch.device
    workers: int | None = None
    team: Team = Team()
    shelf: Shelf | None = None

    def training_batches(
        self, sampler: Sampler, steps: Iterable[int], settings: AugmentSettings
    ) -> Iterator[Batch]:
        """This process's share of each step's images, augmented."""

        def slots_of(step: int) -> list[Slot]:
            drawn = [(s, image) for s, images in sampler.draw(step).items() for image in images]
            slots = [Slot(step, s, place, int(image)) for place, (s, image) in enumerate(drawn)]
            return slots[self.team.rank :: self.team.size]

        pixels = self._pixels(sampler, settings)
        plans, ahead = tee(map(slots_of, steps))
        lacking = ([slot for slot in slots if not pixels.holds(slot)] for slots in ahead)
        for done, planned in zip(self._decode(pixels.decode, lacking), plans, strict=True):
            results = dict(zip(*done, strict=True))
            filled = [
                self._substitute(slot, result, sampler, pixels.decode)
                if isinstance(result := results.get(slot), UnreadableImageError)
                else (slot, result)
                for slot in planned
            ]
            slots, decoded = zip(*filled, strict=True)
            sources, step = [slot.source for slot in slots], slots[0].step
            yield Batch(
                images=_normalise(pixels.join(slots, decoded), self.spec),
                labels=self._tensor(self.labels[[slot.image for slot in slots]]),
                domains=self._tensor(np.array(sources)),
                sizes=tuple(len(list(run)) for _, run in groupby(sources)),
                step=step,
                rng=stream(sampler.seed, "method", step),
            )

    def fixed_batches(
        self, batches: Iterable[Sequence[int]], settings: AugmentSettings | None = None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """The readable images of each batch, with their indices. Augmented only with `settings`."""

        def decode(index: int) -> np.ndarray:
            if settings is None:
                return self.reader.plain(index)
            rng = stream("augment", self.reader.catalogue.key(index))
            return self.reader.augmented(index, settings, rng)

        for indices, results in self._decode(decode, batches):
            readable, pixels = [], []
            for index, result in zip(indices, results, strict=True):
                if isinstance(result, UnreadableImageError):
                    self.reader.skip(index, result)
                else:
                    readable.append(index)
                    pixels.append(result)
            if readable:
                yield readable, to_input(pixels, self.spec, self.device)

    def _pixels(self, sampler: Sampler, settings: AugmentSettings) -> Pixels:
        if not augments_on_device(settings, self.device):
            return HostPixels(self.reader, settings, sampler.seed, self.device)
        # A user's data set may give another image each time, so none of it is kept.
        images = sampler.images if self.reader.thread_safe else 0
        return DevicePixels(
            self.reader, settings, sampler.seed, self.device, images, sampler.images_per_step
        )

    def _decode(self, decode: Callable, batches: Iterable[Sequence]) -> Iterator[tuple]:
        threads = default_threads() if self.workers is None else self.workers
        threads = threads if self.reader.thread_safe else 0
        return map_batches(or_error(decode), batches, threads, batches_ahead(self.device))

    def _substitute(
        self,
        slot: Slot,
        error: UnreadableImageError,
        sampler: Sampler,
        decode: Callable[[Slot], Any],
    ) -> tuple[Slot, Any]:
        """Another image of the same source, so that the batch stays balanced."""
        self.reader.skip(slot.image, error)
        rng = stream(sampler.seed, "substitute", slot.step, slot.place)
        for image in rng.choice(sampler.pools[slot.source], _SUBSTITUTES_TRIED).tolist():
            other = slot._replace(image=image)
            try:
                return other, decode(other)
            except UnreadableImageError as other_error:
                self.reader.skip(image, other_error)
        domain = self.reader.catalogue.domain(slot.image)
        raise AfieldError(f"No training image of domain '{domain}' can be read. {error}")

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values.astype(np.int64), self.device)
