"""Gradient accumulation over micro-batches that fit a CPU's cache."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from afield.methods.contract import Batch, Method, Update
from afield.styles.statistics import slices_of


def micro_batch_updates(method: Method, batch: Batch, slice_size: int | None) -> Iterator[Update]:
    """The method's updates, in micro-batches of at most `slice_size`, where that changes nothing.

    They are drawn at random, so an image's partner in stylization may be any of the batch.
    """
    images = len(batch.labels)
    if not slice_size or images <= slice_size or not _may_accumulate(method, batch):
        yield from method.updates(batch)
        return
    parts = np.array_split(batch.rng.permutation(images), math.ceil(images / slice_size))
    for number, part in enumerate(parts, start=1):
        with slices_of(images):
            (update,) = method.updates(_take(batch, np.sort(part)))
        yield replace(
            update,
            loss=update.loss * len(part) / images,
            metrics=update.metrics or {"loss": update.loss},
            accumulate=number < len(parts),
        )


def _may_accumulate(method: Method, batch: Batch) -> bool:
    norms = (each for each in method.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm))
    return batch.images.is_cpu and method.is_separable() and not any(n.training for n in norms)


def _take(batch: Batch, places: np.ndarray) -> Batch:
    rows = torch.from_numpy(places)
    domains = batch.domains[rows]
    sources, sizes = (tuple(x.tolist()) for x in domains.unique_consecutive(return_counts=True))
    images, labels, ids = batch.images[rows], batch.labels[rows], batch.ids[rows]
    return Batch(images, labels, domains, sizes, batch.step, batch.rng, sources, ids)
