"""From catalogued images to tensors on the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from afield.data.augment import AugmentSettings
from afield.data.batches import CatalogueReader, default_threads, map_batches, or_error
from afield.data.images import UnreadableImageError
from afield.data.sampling import Sampler
from afield.errors import AfieldError
from afield.methods.contract import Batch
from afield.models.spec import BackboneSpec
from afield.seeds import stream
from afield.training.team import Team

_SUBSTITUTES_TRIED = 100


def to_input(pixels: Sequence[np.ndarray], spec: BackboneSpec, device: torch.device) -> Tensor:
    """Normalised images from height × width × 3 bytes. Only the bytes travel to the device."""
    images = torch.from_numpy(np.stack(pixels)).to(device).permute(0, 3, 1, 2).contiguous()
    mean, std = torch.tensor([spec.mean, spec.std], device=device).view(2, 3, 1, 1)
    return images.float().div_(255).sub_(mean).div_(std)


def batches_ahead(device: torch.device) -> int:
    """On a CPU, decoding in the background would only take cores from the model."""
    return 0 if device.type == "cpu" else 2


class _Slot(NamedTuple):
    """One place in a step's batch."""

    step: int
    source: int
    place: int
    image: int


@dataclass
class Feed:
    """`labels` has each catalogued image's class in the head, or −1."""

    reader: CatalogueReader
    labels: np.ndarray
    spec: BackboneSpec
    device: torch.device
    workers: int | None = None
    team: Team = Team()

    def training_batches(
        self, sampler: Sampler, steps: Iterable[int], settings: AugmentSettings
    ) -> Iterator[Batch]:
        """This process's share of each step's images, augmented."""

        def decode(slot: _Slot) -> np.ndarray:
            rng = stream(sampler.seed, "augment", slot.step, slot.place)
            return self.reader.augmented(slot.image, settings, rng)

        def slots_of(step: int) -> list[_Slot]:
            drawn = [(s, image) for s, images in sampler.draw(step).items() for image in images]
            slots = [_Slot(step, s, place, int(image)) for place, (s, image) in enumerate(drawn)]
            return slots[self.team.rank :: self.team.size]

        for planned, results in self._decode(decode, map(slots_of, steps)):
            filled = [
                (slot, result)
                if isinstance(result, np.ndarray)
                else self._substitute(slot, result, sampler, decode)
                for slot, result in zip(planned, results, strict=True)
            ]
            sources, step = [slot.source for slot in planned], planned[0].step
            yield Batch(
                images=to_input([pixels for _, pixels in filled], self.spec, self.device),
                labels=self._tensor(self.labels[[slot.image for slot, _ in filled]]),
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

    def _decode(self, decode: Callable, batches: Iterable[Sequence]) -> Iterator[tuple]:
        threads = default_threads() if self.workers is None else self.workers
        threads = threads if self.reader.thread_safe else 0
        return map_batches(or_error(decode), batches, threads, batches_ahead(self.device))

    def _substitute(
        self,
        slot: _Slot,
        error: UnreadableImageError,
        sampler: Sampler,
        decode: Callable[[_Slot], np.ndarray],
    ) -> tuple[_Slot, np.ndarray]:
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
        return torch.from_numpy(values).to(self.device, torch.int64)
