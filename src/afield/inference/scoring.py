"""Running a model over catalogued images."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from afield.data.images.read import UnreadableImageError
from afield.data.loading.augment import AugmentSettings
from afield.data.loading.reader import CatalogueReader
from afield.data.loading.threads import chunks, default_threads, map_batches, or_error
from afield.inference.extract import extract, scoring_order
from afield.inference.predictor import Predictor
from afield.methods.contract import Method
from afield.metrics.predictions import Predictions
from afield.runtime.context import Runtime
from afield.runtime.devices import batches_ahead
from afield.seeds import stream


@dataclass(frozen=True)
class Loader:
    """Batches of catalogued images. `labels` has each image's class in the head, or −1."""

    reader: CatalogueReader
    labels: np.ndarray
    runtime: Runtime

    def decode(self, decode: Callable, batches: Iterable[Sequence]) -> Iterator[tuple]:
        """Each batch, with what `decode` gives for its items or their errors."""
        threads = default_threads() if self.runtime.workers is None else self.runtime.workers
        threads = threads if self.reader.thread_safe else 0
        return map_batches(or_error(decode), batches, threads, batches_ahead(self.runtime.device))

    def pixels(
        self, batches: Iterable[Sequence[int]], augment: AugmentSettings | None = None
    ) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        """The readable images of each batch, and their indices. `augment` repeats for an image."""

        def decode(index: int) -> np.ndarray:
            if augment is None:
                return self.reader.plain(index)
            rng = stream("augment", self.reader.catalogue.key(index))
            return self.reader.augmented(index, augment, rng)

        for indices, results in self.decode(decode, batches):
            readable, pixels = [], []
            for index, result in zip(indices, results, strict=True):
                if isinstance(result, UnreadableImageError):
                    self.reader.skip(index, result)
                else:
                    readable.append(index)
                    pixels.append(result)
            if readable:
                yield readable, pixels


def predict_split(
    model: Method | Predictor,
    loader: Loader,
    parts: Mapping[str, np.ndarray],
    title: str,
    *,
    features: bool | Callable[[np.ndarray], np.ndarray] = False,
    augment: AugmentSettings | None = None,
    cached: bool = True,
) -> dict[str, Predictions]:
    """By domain, the predictions for its readable images in rising order.

    No batch mixes domains. The processes of a run share the batches, and all get the result.

    Args:
        features: Whether to keep the features, or a function that shortens them.
        cached: False for weights that will not be seen again, as in the middle of training.
    """
    results, distributed = {}, loader.runtime.distributed
    width = None if features else 0
    ordered, forward = (
        (model.scoring_order, model.extract)
        if isinstance(model, Predictor)
        else (partial(scoring_order, model), partial(extract, model))
    )
    with loader.runtime.progress.task(title, sum(map(len, parts.values()))) as advance:
        for domain, indices in parts.items():
            order, size = ordered(len(indices))
            batches = list(chunks(indices[order].tolist(), size))
            pixels = loader.pixels(batches[distributed.rank :: distributed.size], augment)
            own = []
            for read, logits, rows in forward(pixels, features=bool(features), cached=cached):
                kept = features(rows) if callable(features) else rows[:, :width].copy()
                own.append(Predictions(np.array(read), loader.labels[read], logits, kept))
                advance(len(read) * distributed.size)
            if done := [batch for share in distributed.gather(own) for batch in share]:
                joined = Predictions.join(done)
                results[domain] = joined.take(np.argsort(joined.indices))
    return results
