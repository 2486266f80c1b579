"""Training batches: sampled, augmented and on the device."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, tee
from typing import Any

import numpy as np
from torch import Tensor

from afield.data.images.read import UnreadableImageError
from afield.data.loading.augment import AugmentSettings
from afield.data.loading.sampling import Sampler
from afield.errors import AfieldError
from afield.inference.extract import normalise
from afield.inference.scoring import Loader
from afield.methods.contract import Batch
from afield.models.spec import BackboneSpec
from afield.runtime.tensors import to_device
from afield.seeds import stream
from afield.training.augmenters import (
    Augmenter,
    DeviceAugmenter,
    HostAugmenter,
    Sample,
    augments_on_device,
)

_SUBSTITUTES_TRIED = 100


def training_batches(
    loader: Loader,
    spec: BackboneSpec,
    sampler: Sampler,
    steps: Iterable[int],
    settings: AugmentSettings,
) -> Iterator[Batch]:
    """This process's share of each step's images, augmented."""

    def tensor(values: np.ndarray) -> Tensor:
        return to_device(values.astype(np.int64), loader.runtime.device)

    def samples_of(step: int) -> list[Sample]:
        drawn = [(s, image) for s, images in sampler.draw(step).items() for image in images]
        samples = [Sample(step, s, place, int(image)) for place, (s, image) in enumerate(drawn)]
        return samples[loader.runtime.distributed.rank :: loader.runtime.distributed.size]

    augmenter = _augmenter(loader, sampler, settings)
    plans, ahead = tee(map(samples_of, steps))
    lacking = ([sample for sample in samples if not augmenter.holds(sample)] for samples in ahead)
    for done, planned in zip(loader.decode(augmenter.decode, lacking), plans, strict=True):
        results = dict(zip(*done, strict=True))
        filled = [
            _substitute(loader, sample, result, sampler, augmenter.decode)
            if isinstance(result := results.get(sample), UnreadableImageError)
            else (sample, result)
            for sample in planned
        ]
        samples, decoded = zip(*filled, strict=True)
        sources, step = [sample.source for sample in samples], samples[0].step
        yield Batch(
            images=normalise(augmenter.join(samples, decoded), spec),
            labels=tensor(loader.labels[[sample.image for sample in samples]]),
            domains=tensor(np.array(sources)),
            sizes=tuple(len(list(run)) for _, run in groupby(sources)),
            step=step,
            rng=stream(sampler.seed, "method", step),
            sources=tuple(source for source, _ in groupby(sources)),
            ids=tensor(sampler.ids_of([sample.image for sample in samples])),
        )


def _augmenter(loader: Loader, sampler: Sampler, settings: AugmentSettings) -> Augmenter:
    reader, device = loader.reader, loader.runtime.device
    if not augments_on_device(settings, device):
        return HostAugmenter(reader, settings, sampler.seed, device)
    # A user's data set may give another image each time, so none of it is kept.
    images = sampler.images if reader.thread_safe else 0
    return DeviceAugmenter(reader, settings, sampler.seed, device, images, sampler.images_per_step)


def _substitute(
    loader: Loader,
    sample: Sample,
    error: UnreadableImageError,
    sampler: Sampler,
    decode: Callable[[Sample], Any],
) -> tuple[Sample, Any]:
    """Another image of the same source, so that the batch stays balanced."""
    loader.reader.skip(sample.image, error)
    rng = stream(sampler.seed, "substitute", sample.step, sample.place)
    for image in rng.choice(sampler.pools[sample.source], _SUBSTITUTES_TRIED).tolist():
        other = sample._replace(image=image)
        try:
            return other, decode(other)
        except UnreadableImageError as other_error:
            loader.reader.skip(image, other_error)
    domain = loader.reader.catalogue.domain(sample.image)
    raise AfieldError(f"No training image of domain '{domain}' can be read. {error}")
