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
from afield.runtime.distributed import Distributed
from afield.runtime.tensors import to_device
from afield.seeds import stream
from afield.training.augmenters import (
    Augmenter,
    DeviceAugmenter,
    HostAugmenter,
    Sample,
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
class Loader:
    """`labels` has each catalogued image's class in the head, or −1.

    `shelf` is for a backbone that does not change: scoring takes its features from there.
    """

    reader: CatalogueReader
    labels: np.ndarray
    spec: BackboneSpec
    device: torch.device
    workers: int | None = None
    distributed: Distributed = Distributed()
    shelf: Shelf | None = None

    def training_batches(
        self, sampler: Sampler, steps: Iterable[int], settings: AugmentSettings
    ) -> Iterator[Batch]:
        """This process's share of each step's images, augmented."""

        def samples_of(step: int) -> list[Sample]:
            drawn = [(s, image) for s, images in sampler.draw(step).items() for image in images]
            samples = [Sample(step, s, place, int(image)) for place, (s, image) in enumerate(drawn)]
            return samples[self.distributed.rank :: self.distributed.size]

        pixels = self._pixels(sampler, settings)
        plans, ahead = tee(map(samples_of, steps))
        lacking = ([sample for sample in samples if not pixels.holds(sample)] for samples in ahead)
        for done, planned in zip(self._decode(pixels.decode, lacking), plans, strict=True):
            results = dict(zip(*done, strict=True))
            filled = [
                self._substitute(sample, result, sampler, pixels.decode)
                if isinstance(result := results.get(sample), UnreadableImageError)
                else (sample, result)
                for sample in planned
            ]
            samples, decoded = zip(*filled, strict=True)
            sources, step = [sample.source for sample in samples], samples[0].step
            yield Batch(
                images=_normalise(pixels.join(samples, decoded), self.spec),
                labels=self._tensor(self.labels[[sample.image for sample in samples]]),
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

    def _pixels(self, sampler: Sampler, settings: AugmentSettings) -> Augmenter:
        if not augments_on_device(settings, self.device):
            return HostAugmenter(self.reader, settings, sampler.seed, self.device)
        # A user's data set may give another image each time, so none of it is kept.
        images = sampler.images if self.reader.thread_safe else 0
        return DeviceAugmenter(
            self.reader, settings, sampler.seed, self.device, images, sampler.images_per_step
        )

    def _decode(self, decode: Callable, batches: Iterable[Sequence]) -> Iterator[tuple]:
        threads = default_threads() if self.workers is None else self.workers
        threads = threads if self.reader.thread_safe else 0
        return map_batches(or_error(decode), batches, threads, batches_ahead(self.device))

    def _substitute(
        self,
        sample: Sample,
        error: UnreadableImageError,
        sampler: Sampler,
        decode: Callable[[Sample], Any],
    ) -> tuple[Sample, Any]:
        """Another image of the same source, so that the batch stays balanced."""
        self.reader.skip(sample.image, error)
        rng = stream(sampler.seed, "substitute", sample.step, sample.place)
        for image in rng.choice(sampler.pools[sample.source], _SUBSTITUTES_TRIED).tolist():
            other = sample._replace(image=image)
            try:
                return other, decode(other)
            except UnreadableImageError as other_error:
                self.reader.skip(image, other_error)
        domain = self.reader.catalogue.domain(sample.image)
        raise AfieldError(f"No training image of domain '{domain}' can be read. {error}")

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values.astype(np.int64), self.device)
