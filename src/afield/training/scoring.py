"""Running a model over images without training it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.data.augment import AugmentSettings
from afield.data.batches import chunks
from afield.methods.contract import Method
from afield.seeds import stream
from afield.training.feed import Feed
from afield.training.progress import Progress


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
    return range(count), 32


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(was_training)


def run_over(
    model: Method,
    function: Callable[[Tensor, Tensor], Tensor],
    feed: Feed,
    parts: Mapping[str, np.ndarray],
    progress: Progress,
    title: str,
    augment: AugmentSettings | None = None,
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """By domain, the readable images in rising order and the rows of `function(images, labels)`.

    No batch mixes domains. The processes of a team share the batches, and all get the result.
    """
    results = {}
    with evaluating(model), progress.task(title, sum(map(len, parts.values()))) as advance:
        for domain, indices in parts.items():
            order, size = scoring_order(model, len(indices))
            batches = list(chunks(indices[order].tolist(), size))[feed.team.rank :: feed.team.size]
            own = []
            for read, images in feed.fixed_batches(batches, augment):
                labels = torch.from_numpy(feed.labels[read]).to(feed.device)
                own.append((read, function(images, labels).cpu().numpy()))
                advance(len(read) * feed.team.size)
            if done := [batch for share in feed.team.gather(own) for batch in share]:
                scored, rows = (np.concatenate(column) for column in zip(*done, strict=True))
                results[domain] = np.sort(scored), rows[np.argsort(scored)]
    return results


def logits_and_features(model: Method, images: Tensor) -> tuple[Tensor, Tensor]:
    features = model.features(images)
    return model.head(features) if model.ends_in_head() else model(images), features


def judge(logits: Tensor, labels: Tensor, *more: Tensor) -> Tensor:
    """A row for each image: its answer, confidence and loss, and then its rows of `more`."""
    confidence, predicted = logits.softmax(dim=1).max(dim=1)
    losses = F.cross_entropy(logits, labels, reduction="none", ignore_index=-1)
    return torch.column_stack([predicted.float(), confidence, losses, *more])


def answer(
    model: Method,
    feed: Feed,
    parts: Mapping[str, np.ndarray],
    progress: Progress,
    title: str,
    augment: AugmentSettings | None = None,
    temperature: float = 1.0,
    embed: Callable[[Tensor], Tensor] | None = None,
) -> dict[str, Answers]:
    """The model's answers on each of `parts` that has a readable image."""

    def judged(images: Tensor, labels: Tensor) -> Tensor:
        if embed is None:
            return judge(model(images) / temperature, labels)
        logits, features = logits_and_features(model, images)
        return judge(logits / temperature, labels, embed(features))

    scored = run_over(model, judged, feed, parts, progress, title, augment)
    return {
        domain: Answers.of(indices, feed.labels[indices], rows)
        for domain, (indices, rows) in scored.items()
    }
