"""A trained model, ready to label images."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from afield.data.images.preprocess import Preprocessing
from afield.data.images.read import UnreadableImageError
from afield.data.loading.threads import chunks, default_threads, map_batches, or_error
from afield.files import PathLike
from afield.inference.extract import extract, scoring_order
from afield.inference.model_file import ModelMetadata, find_model_file, load_model
from afield.inference.prediction import Prediction, expand_images
from afield.methods.contract import Method
from afield.runtime.devices import batches_ahead, choose_device

log = logging.getLogger(__name__)

OnUnreadable = Callable[[UnreadableImageError], None]


class Output(NamedTuple):
    """What the network makes of one image, before the temperature."""

    path: str | None
    logits: np.ndarray
    features: np.ndarray


_Outcome = Output | UnreadableImageError


class Classifier:
    """A trained model, as `afield.load` returns it. It always computes in float32.

    Attributes:
        classes: The class names, in the order of the logits.
        sources: The domains that it was trained on.
        module: The torch module, from normalised images to logits.
        temperature: What the logits are divided by, to give the probabilities.
        adapted: Whether `afield.adapt` has fitted it to a new domain.
        path: The file that it was loaded from.
    """

    def __init__(
        self, module: Method, card: ModelMetadata, device: str = "auto", path: Path | None = None
    ) -> None:
        self.path = path
        self.device = choose_device(device)
        self.module = module.to(self.device)
        self.classes, self.sources = list(card.classes), list(card.sources)
        self.card, self.temperature = card, card.temperature
        self.adapted = card.logit_shift is not None
        self.preprocessing = Preprocessing(module.backbone.spec.image_size, card.intensity)

    def predict(self, images: Any) -> list[Prediction]:
        """One prediction for each file, PIL image or array, and for each image in a folder.

        An unreadable image is an error here, so that results never slip out of line with inputs.
        """
        return list(self.stream(images, on_unreadable=_raise))

    def stream(
        self, images: Any, on_unreadable: OnUnreadable | None = None
    ) -> Iterator[Prediction]:
        """Like `predict`, but lazy. An unreadable image is logged, or handed over, and left out."""
        reference = self.card.reference
        for path, logits, features in self.outputs(images, on_unreadable):
            shares = torch.from_numpy(logits).div(self.temperature).softmax(dim=0).tolist()
            best = int(np.argmax(shares))
            novelty = None if reference is None else float(reference.novelty(features))
            probabilities = dict(zip(self.classes, shares, strict=True))
            yield Prediction(self.classes[best], shares[best], probabilities, path, novelty)

    def embed(self, images: Any) -> np.ndarray:
        """The features that the head classifies: a float32 row for each of `predict`'s images."""
        rows = [output.features for output in self.outputs(images, _raise)]
        return np.array(rows, np.float32).reshape(len(rows), self.module.head.in_features)

    def outputs(
        self, images: Any, on_unreadable: OnUnreadable | None = None, *, cached: bool = False
    ) -> Iterator[Output]:
        """Like `stream`, but with logits and features. `cached` uses the feature cache."""
        for outcome in self._outcomes(expand_images(images), cached):
            if isinstance(outcome, UnreadableImageError):
                (on_unreadable or _warn)(outcome)
            else:
                yield outcome

    def _outcomes(self, sources: Iterable[Any], cached: bool) -> Iterator[_Outcome]:
        if not self.module.depends_on_batch:
            return self._in_batches(sources, scoring_order(self.module, 0)[1], cached)
        listed = list(sources)
        order, size = scoring_order(self.module, len(listed))
        shuffled = list(self._in_batches((listed[place] for place in order), size, cached))
        return (shuffled[place] for place in np.argsort(order))

    def _in_batches(self, sources: Iterable[Any], size: int, cached: bool) -> Iterator[_Outcome]:
        in_memory = threading.Lock()

        def decode(source: Any) -> np.ndarray:
            # A PIL image reads its file lazily, and the same one may be listed twice.
            with nullcontext() if isinstance(source, Path) else in_memory:
                return self.preprocessing(source)

        batches, ahead = chunks(sources, size), batches_ahead(self.device)
        decoded = map_batches(or_error(decode), batches, default_threads(), ahead)
        readable = ((each, [x for x in each[1] if isinstance(x, np.ndarray)]) for each in decoded)
        for (batch, results), logits, features in extract(self.module, readable, cached=cached):
            rows = zip(logits, features, strict=True)
            for source, result in zip(batch, results, strict=True):
                path = os.fspath(source) if isinstance(source, Path) else None
                yield Output(path, *next(rows)) if isinstance(result, np.ndarray) else result


def load(
    run: PathLike,
    *,
    device: str = "auto",
    backbone: nn.Module | None = None,
    method: str | type[Method] | None = None,
) -> Classifier:
    """Open a run folder or a model file, with no network and no pickle.

    Args:
        run: The folder, or its model.safetensors.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        backbone: The module again, if the model was trained on your own.
        method: The method again, if it is your own and overrides `forward` or `features`.
    """
    path = find_model_file(run)
    return Classifier(*load_model(path, backbone, method), device, path)


def predict(run: PathLike, images: Any, **options: Any) -> list[Prediction]:
    """`afield predict`: unreadable files are logged and left out. `options` are those of `load`."""
    return list(load(run, **options).stream(images))


def _raise(error: UnreadableImageError) -> None:
    raise error


def _warn(error: UnreadableImageError) -> None:
    log.warning("%s It is skipped.", error)
