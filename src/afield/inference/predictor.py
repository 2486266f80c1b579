"""From images to predictions, whichever runtime computes the network. It imports no torch."""

import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from afield.data.images.read import UnreadableImageError
from afield.data.loading.threads import chunks, default_threads, map_batches, or_error
from afield.inference.inputs import expand_images, list_images
from afield.inference.metadata import ModelMetadata
from afield.inference.prediction import Prediction, PredictionList
from afield.metrics.decision import DecisionRule

log = logging.getLogger(__name__)

Tag = TypeVar("Tag")
Batches = Iterable[tuple[Tag, Sequence[np.ndarray]]]
OnUnreadable = Callable[[UnreadableImageError], None]


class Output(NamedTuple):
    """What the network makes of one image, before the temperature."""

    path: str | None
    logits: np.ndarray
    features: np.ndarray


_Outcome = Output | UnreadableImageError


class Predictor(ABC):
    """A trained model, as `afield.load` returns it.

    Attributes:
        classes: The class names, in the order of the logits.
        sources: The domains that it was trained on.
        temperature: What the logits are divided by, to give the probabilities.
        rule: The decision rule that `afield.calibrate` has stored, if any.
        adapted: Whether `afield.adapt` has fitted it to a new domain.
        depends_on_batch: Whether an image's answer depends on the others in its batch.
        path: The file that it was loaded from.
    """

    depends_on_batch = False
    _batches_ahead = 0

    def __init__(
        self, card: ModelMetadata, image_size: int, num_features: int, path: Path | None
    ) -> None:
        self.card, self.path, self.num_features = card, path, num_features
        self.classes, self.sources = list(card.classes), list(card.sources)
        self.temperature, self.rule = card.temperature, card.rule
        self.adapted = card.adapted
        self.preprocessing = card.preprocessing(image_size)

    @abstractmethod
    def extract(
        self, batches: Batches[Tag], *, features: bool = True, cached: bool = False
    ) -> Iterator[tuple[Tag, np.ndarray, np.ndarray]]:
        """Each batch's tag, logits and features. A batch is a tag and preprocessed images."""

    @abstractmethod
    def scoring_order(self, count: int) -> tuple[Sequence[int], int]:
        """The order in which `count` images meet the model, and the size of its batches."""

    def predict(self, images: Any) -> PredictionList:
        """One prediction for each file, PIL image or array, and each image in a folder or table.

        An unreadable image is an error here, so that results never slip out of line with inputs.
        """
        return PredictionList(self.stream(images, on_unreadable=_raise))

    def stream(
        self, images: Any, on_unreadable: OnUnreadable | None = None, *, novelty: bool = True
    ) -> Iterator[Prediction]:
        """Like `predict`, but lazy. An unreadable image is logged, or handed over, and left out."""
        listed, ahead = tee(list_images(images))
        outcomes = self._outcomes((each.image for each in ahead), features=novelty)
        for outcome, source in zip(outcomes, listed, strict=True):
            if isinstance(outcome, UnreadableImageError):
                (on_unreadable or _warn)(outcome)
            else:
                yield self.decide(outcome, novelty=novelty, columns=source.columns)

    def score(self, pixels: Sequence[np.ndarray]) -> Iterator[Output]:
        """The outputs for images that have been through `preprocessing`."""
        batches = ((None, batch) for batch in chunks(pixels, self.scoring_order(0)[1]))
        for _, logits, features in self.extract(batches):
            yield from (Output(None, *rows) for rows in zip(logits, features, strict=True))

    def decide(
        self, output: Output, *, novelty: bool = True, columns: Mapping[str, Any] | None = None
    ) -> Prediction:
        """The prediction for the network's output. Every way of predicting ends here."""
        scaled = output.logits.astype(np.float64) / self.temperature
        weights = np.exp(scaled - scaled.max())
        shares = weights / weights.sum()
        (best,), (review,) = (self.rule or DecisionRule()).apply(shares[None], self.classes)
        reference = self.card.reference if novelty else None
        return Prediction(
            self.classes[best],
            float(shares[best]),
            dict(zip(self.classes, shares.tolist(), strict=True)),
            output.path,
            None if reference is None else float(reference.novelty(output.features)),
            bool(review),
            columns=columns,
        )

    def embed(self, images: Any) -> np.ndarray:
        """The features that the head classifies: a float32 row for each of `predict`'s images."""
        rows = [output.features for output in self.outputs(images, _raise)]
        return np.array(rows, np.float32).reshape(len(rows), self.num_features)

    def outputs(
        self, images: Any, on_unreadable: OnUnreadable | None = None, *, cached: bool = False
    ) -> Iterator[Output]:
        """Like `stream`, but with logits and features. `cached` uses the feature cache."""
        for outcome in self._outcomes(expand_images(images), cached=cached):
            if isinstance(outcome, UnreadableImageError):
                (on_unreadable or _warn)(outcome)
            else:
                yield outcome

    def _outcomes(self, sources: Iterable[Any], **how: bool) -> Iterator[_Outcome]:
        if not self.depends_on_batch:
            return self._in_batches(sources, self.scoring_order(0)[1], **how)
        listed = list(sources)
        order, size = self.scoring_order(len(listed))
        shuffled = list(self._in_batches((listed[place] for place in order), size, **how))
        return (shuffled[place] for place in np.argsort(order))

    def _in_batches(self, sources: Iterable[Any], size: int, **how: bool) -> Iterator[_Outcome]:
        in_memory = threading.Lock()

        def decode(source: Any) -> np.ndarray:
            # A PIL image reads its file lazily, and the same one may be listed twice.
            with nullcontext() if isinstance(source, Path) else in_memory:
                return self.preprocessing(source)

        batches = chunks(sources, size)
        decoded = map_batches(or_error(decode), batches, default_threads(), self._batches_ahead)
        readable = ((each, [x for x in each[1] if isinstance(x, np.ndarray)]) for each in decoded)
        for (batch, results), logits, features in self.extract(readable, **how):
            rows = zip(logits, features, strict=True)
            for source, result in zip(batch, results, strict=True):
                path = os.fspath(source) if isinstance(source, Path) else None
                yield Output(path, *next(rows)) if isinstance(result, np.ndarray) else result


def _raise(error: UnreadableImageError) -> None:
    raise error


def _warn(error: UnreadableImageError) -> None:
    log.warning("%s It is skipped.", error)
