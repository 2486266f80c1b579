"""Scoring inside a run: a module in training, on images that its processes share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from afield.data.images.read import UnreadableImageError
from afield.data.loading.reader import CatalogueReader
from afield.data.loading.threads import chunks, default_threads, map_batches, or_error
from afield.inference.extract import extract, scoring_order
from afield.metrics.predictions import Predictions
from afield.models.classifier import ClassifierModule
from afield.runtime.devices import batches_ahead
from afield.runtime.distributed import Runtime


@dataclass(frozen=True)
class Loader:
    """Batches of catalogued images. `labels` has each image's class in the head, or −1.

    For multi-label data it has a row for each image, as `MultiLabelTarget` takes them.
    """

    reader: CatalogueReader
    labels: np.ndarray
    runtime: Runtime

    @property
    def strata(self) -> np.ndarray:
        """One class for each image, to sample evenly by. Of several labels, the rarest."""
        return self.labels if self.labels.ndim == 1 else self.reader.catalogue.label_ids

    def decode(self, decode: Callable, batches: Iterable[Sequence]) -> Iterator[tuple]:
        """Each batch, with what `decode` gives for its items or their errors."""
        threads = default_threads() if self.runtime.workers is None else self.runtime.workers
        threads = threads if self.reader.thread_safe else 0
        return map_batches(or_error(decode), batches, threads, batches_ahead(self.runtime.device))

    def pixels(
        self, batches: Iterable[Sequence[int]]
    ) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        """The indices of each batch's readable images, and their preprocessed pixels."""
        return self.readable(self.reader.plain, batches)

    def readable(
        self, decode: Callable[[int], Any], batches: Iterable[Sequence[int]]
    ) -> Iterator[tuple[list[int], list[Any]]]:
        """The indices of each batch's readable images, and what `decode` gives for them."""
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
    model: ClassifierModule,
    loader: Loader,
    parts: Mapping[str, np.ndarray],
    title: str,
    *,
    features: bool | Callable[[np.ndarray], np.ndarray] = False,
    cached: bool = True,
) -> dict[str, Predictions]:
    """By domain, the predictions for its readable images in rising order.

    No batch mixes domains. The processes of a run share the batches, and all get the result.

    Args:
        features: Whether to keep the features, or a function that shortens them.
        cached: False for weights that will not be seen again, as in the middle of training.
    """
    distributed, width = loader.runtime.distributed, None if features else 0
    batches: list[list[int]] = []
    for indices in parts.values():
        order, size = scoring_order(model, len(indices))
        batches += chunks(indices[order].tolist(), size)
    own = []
    with loader.runtime.progress.task(title, sum(map(len, parts.values()))) as advance:
        pixels = loader.pixels(batches[distributed.rank :: distributed.size])
        for read, logits, rows in extract(model, pixels, features=bool(features), cached=cached):
            kept = features(rows) if callable(features) else rows[:, :width].copy()
            own.append(Predictions(np.array(read), loader.labels[read], logits, kept))
            advance(len(read) * distributed.size)
    if not (done := [batch for part in distributed.gather(own) for batch in part]):
        return {}
    joined = Predictions.join(done)
    scored, first = np.unique(joined.indices, return_index=True)
    rows_of = {domain: first[np.isin(scored, indices)] for domain, indices in parts.items()}
    return {domain: joined.take(each) for domain, each in rows_of.items() if len(each)}
