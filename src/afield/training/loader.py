"""Batches of a run's images: augmented for training and scoring, and plain for a method's pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import tee

import numpy as np
import torch
from torch import Tensor

from afield.config.sizes import ImageSize
from afield.data.images.read import UnreadableImageError
from afield.data.loading.sampling import Sampler
from afield.data.loading.threads import chunks
from afield.errors import AfieldError
from afield.inference.extract import evaluating, normalise, scoring_order, to_input
from afield.inference.scoring import Loader
from afield.methods.contract import Batch, Method
from afield.models.spec import BackboneSpec
from afield.runtime.tensors import to_device
from afield.seeds import stream
from afield.training.augmentation.pipeline import augment, draw, stored_size
from afield.training.augmentation.settings import AugmentSettings
from afield.training.image_store import ImageStore, Resized

_SUBSTITUTES_TRIED = 100


def training_batches(
    loader: Loader,
    spec: BackboneSpec,
    sampler: Sampler,
    steps: Iterable[int],
    settings: AugmentSettings,
) -> Iterator[Batch]:
    """This process's part of each step's images, augmented."""
    reader, device, distributed = loader.reader, loader.runtime.device, loader.runtime.distributed
    own = slice(distributed.rank, None, distributed.size)
    stored = stored_size(spec.image_size, settings)
    # A user's data set may give another image each time, so none of it is kept.
    most_kept = sampler.images if reader.thread_safe else 0
    store = ImageStore(stored, most_kept, sampler.images_per_step, device)

    def plan(step: int) -> tuple[int, np.ndarray, list[int]]:
        drawn = sampler.draw(step)
        sources = np.repeat(list(drawn), [len(each) for each in drawn.values()])
        return step, sources[own], np.concatenate(list(drawn.values()))[own].tolist()

    plans, ahead = tee(map(plan, steps))
    lacking = ([image for image in images if image not in store] for _, _, images in ahead)
    decoded = loader.decode(partial(reader.resized, size=stored), lacking)
    for done, (step, sources, images) in zip(decoded, plans, strict=True):
        new = dict(zip(*done, strict=True))
        for place, image in enumerate(images):
            if isinstance(error := new.get(image), UnreadableImageError):
                reader.skip(image, error)
                rng = stream(sampler.seed, "substitute", step, place * own.step + own.start)
                others = rng.choice(sampler.pools[sources[place]], _SUBSTITUTES_TRIED).tolist()
                images[place], resized = _first_readable(loader, others, stored, error)
                new[images[place]] = resized
        draws = draw(stream(sampler.seed, "augment", step), sampler.images_per_step)[own]
        views = augment(*store.gather(images, new), draws, spec.image_size, settings)
        domains, ids = to_device(np.array([sources, sampler.ids_of(images)], np.int64), device)
        labels = to_device(loader.labels[images].astype(np.int64), device)
        present, sizes = (tuple(x.tolist()) for x in np.unique(sources, return_counts=True))
        rng = stream(sampler.seed, "method", step)
        yield Batch(normalise(views, spec), labels, domains, sizes, step, rng, present, ids)


def _first_readable(
    loader: Loader, images: Sequence[int], stored: ImageSize, cause: UnreadableImageError
) -> tuple[int, Resized]:
    """A substitute from the same source, so that the batch stays balanced."""
    for image in images:
        try:
            return image, loader.reader.resized(image, stored)
        except UnreadableImageError as error:
            loader.reader.skip(image, error)
    domain = loader.reader.catalogue.domain(images[0])
    raise AfieldError(f"No training image of domain '{domain}' can be read. {cause}")


@dataclass(frozen=True)
class AugmentedLoader(Loader):
    """Gives an augmented view in place of each image, and the same one each time."""

    settings: AugmentSettings

    @classmethod
    def of(cls, loader: Loader, settings: AugmentSettings) -> "AugmentedLoader":
        return cls(loader.reader, loader.labels, loader.runtime, settings)

    def pixels(
        self, batches: Iterable[Sequence[int]]
    ) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        size, key = self.reader.preprocessing.size, self.reader.catalogue.key
        decode = partial(self.reader.resized, size=stored_size(size, self.settings))
        for indices, resized in self.readable(decode, batches):
            pixels, aspects = map(np.array, zip(*resized, strict=True))
            draws = np.concatenate([draw(stream("view", key(index)), 1) for index in indices])
            batch = to_device(pixels, self.runtime.device)
            views = augment(batch, aspects, draws, size, self.settings).mul_(255).round_()
            yield (
                indices,
                list(views.to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()),
            )


class SourceImages:
    """The contract's `TrainingImages`. A run's processes share a pass, and all get its rows."""

    def __init__(self, method: Method, loader: Loader, sampler: Sampler) -> None:
        self.method, self.loader, self.sampler = method, loader, sampler
        self.steps_per_epoch = sampler.steps_for(1)

    def map(self, function: Callable[[Tensor], Tensor]) -> tuple[np.ndarray, np.ndarray]:
        runtime, spec = self.loader.runtime, self.method.backbone.spec
        images, distributed = np.unique(np.concatenate(self.sampler.pools)), runtime.distributed
        batches = list(chunks(images.tolist(), scoring_order(self.method, 0)[1]))
        own = []
        with runtime.progress.task("Passing over the sources", len(images)) as advance:
            for read, pixels in self.loader.pixels(batches[distributed.rank :: distributed.size]):
                with evaluating(self.method):
                    rows = function(to_input(pixels, spec, runtime.device))
                own.append((self.sampler.ids_of(read), rows.float().cpu().numpy()))
                advance(len(read) * distributed.size)
        done = [batch for part in distributed.gather(own) for batch in part]
        ids, found = map(np.concatenate, zip(*sorted(done, key=lambda x: x[0][0]), strict=True))
        return ids, found
