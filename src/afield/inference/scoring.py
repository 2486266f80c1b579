"""Running a model over images without training it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.data.loading.augment import AugmentSettings
from afield.data.loading.reader import chunks
from afield.methods.contract import Method
from afield.progress import Progress
from afield.runtime.onednn import fast_linear
from afield.runtime.tensors import to_device
from afield.seeds import stream
from afield.training.loader import Loader

# Larger batches' tensors leave the caches, and the allocator maps them afresh for each layer.
_PIXELS_ON_CPU = 8 * 224**2


@dataclass(frozen=True)
class Answers:
    """Per image: its index in the catalogue, its label, the predicted one, and how sure that is.

    An image of a class that the model lacks has the label −1, and so is always wrong. `embedding`
    has no columns unless one was asked for.
    """

    indices: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    losses: np.ndarray
    embedding: np.ndarray

    @classmethod
    def of(cls, indices: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> "Answers":
        """From the rows of `judge`."""
        return cls(indices, labels, rows[:, 0].astype(int), rows[:, 1], rows[:, 2], rows[:, 3:])

    @classmethod
    def join(cls, parts: Iterable["Answers"]) -> "Answers":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def take(self, rows: np.ndarray) -> "Answers":
        return Answers(*(column[rows] for column in vars(self).values()))

    @property
    def right(self) -> np.ndarray:
        return self.labels == self.predicted

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.right))


@dataclass(frozen=True)
class Validation:
    """Accuracy and loss on each source that has validation images."""

    accuracies: dict[str, float] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)

    @property
    def accuracy(self) -> float | None:
        return fmean(self.accuracies.values()) if self.accuracies else None

    @property
    def loss(self) -> float | None:
        return fmean(self.losses.values()) if self.losses else None


def scoring_order(model: Method, count: int) -> tuple[Sequence[int], int]:
    """The order in which `count` images meet the model, and the size of its batches.

    Where batch mates matter, a fixed shuffle keeps a batch from being all of one class.
    """
    if model.depends_on_batch:
        return stream("batch mates").permutation(count).tolist(), 64
    if not next(model.parameters()).is_cpu:
        return range(count), 32
    return range(count), min(32, max(2, _PIXELS_ON_CPU // model.backbone.spec.image_size**2))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    try:
        with torch.no_grad(), fast_linear():
            model.eval()
            yield
    finally:
        model.train(was_training)


class Outputs:
    """A batch's features and logits, each computed when it is first asked for."""

    def __init__(
        self, model: Method, images: Tensor | None = None, features: Tensor | None = None
    ) -> None:
        self._model, self._images = model, images
        if features is not None:
            self.features = features

    @cached_property
    def features(self) -> Tensor:
        assert self._images is not None
        return self._model.features(self._images)

    @cached_property
    def logits(self) -> Tensor:
        model = self._model
        return model.head(self.features) if model.ends_in_head() else model(self._images)


def run_over(
    model: Method,
    function: Callable[[Outputs, Tensor], Tensor],
    loader: Loader,
    parts: Mapping[str, np.ndarray],
    progress: Progress,
    title: str,
    augment: AugmentSettings | None = None,
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """By domain, the readable images in rising order and the rows of `function(outputs, labels)`.

    No batch mixes domains. The processes of a team share the batches, and all get the result.
    """
    results = {}
    with evaluating(model), progress.task(title, sum(map(len, parts.values()))) as advance:
        for domain, indices in parts.items():
            order, size = scoring_order(model, len(indices))
            batches = list(chunks(indices[order].tolist(), size))[
                loader.distributed.rank :: loader.distributed.size
            ]
            own = []
            for read, outputs in _outputs(model, loader, batches, augment):
                labels = to_device(loader.labels[read], loader.device)
                own.append((read, function(outputs, labels).cpu().numpy()))
                advance(len(read) * loader.distributed.size)
            if done := [batch for share in loader.distributed.gather(own) for batch in share]:
                scored, rows = (np.concatenate(column) for column in zip(*done, strict=True))
                results[domain] = np.sort(scored), rows[np.argsort(scored)]
    return results


def features_of(
    model: Method, loader: Loader, parts: Mapping[str, np.ndarray], progress: Progress, title: str
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return run_over(model, lambda outputs, _: outputs.features, loader, parts, progress, title)


def _outputs(
    model: Method, loader: Loader, batches: list[list[int]], augment: AugmentSettings | None
) -> Iterator[tuple[list[int], Outputs]]:
    shelf = None if augment else loader.shelf
    if shelf is not None and (remembered := [i for each in batches for i in each if i in shelf]):
        lacking = (index for each in batches for index in each if index not in shelf)
        size = len(batches[0])
        batches = list(chunks(lacking, size))
        for read in chunks(remembered, size):
            yield read, Outputs(model, features=to_device(shelf.take(read), loader.device))
    for read, images in loader.fixed_batches(batches, augment):
        outputs = Outputs(model, images)
        if shelf is not None:
            shelf.put(read, outputs.features.cpu().numpy())
        yield read, outputs


def judge(logits: Tensor, labels: Tensor, *more: Tensor) -> Tensor:
    """A row for each image: its answer, confidence and loss, and then its rows of `more`."""
    confidence, predicted = logits.softmax(dim=1).max(dim=1)
    losses = F.cross_entropy(logits, labels, reduction="none", ignore_index=-1)
    return torch.column_stack([predicted.float(), confidence, losses, *more])


def answer(
    model: Method,
    loader: Loader,
    parts: Mapping[str, np.ndarray],
    progress: Progress,
    title: str,
    augment: AugmentSettings | None = None,
    temperature: float = 1.0,
    embed: Callable[[Tensor], Tensor] | None = None,
) -> dict[str, Answers]:
    """The model's answers on each of `parts` that has a readable image."""

    def judged(outputs: Outputs, labels: Tensor) -> Tensor:
        more = [embed(outputs.features)] if embed else []
        return judge(outputs.logits / temperature, labels, *more)

    scored = run_over(model, judged, loader, parts, progress, title, augment)
    return {
        domain: Answers.of(indices, loader.labels[indices], rows)
        for domain, (indices, rows) in scored.items()
    }
