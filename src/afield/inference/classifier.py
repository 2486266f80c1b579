"""A trained model, ready to label images."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from afield.data.batches import Preprocessing, chunks, default_threads, map_batches, or_error
from afield.data.images import UnreadableImageError
from afield.data.walk import find_images
from afield.errors import AfieldError
from afield.files import PathLike
from afield.inference.model_file import ModelCard, load_model
from afield.methods.contract import Method
from afield.training.devices import choose_device
from afield.training.feed import batches_ahead, to_input
from afield.training.scoring import evaluating, scoring_order

log = logging.getLogger(__name__)

OnUnreadable = Callable[[UnreadableImageError], None]
# The image's path, if it has one, and its probabilities or its error.
_Outcome = tuple[str | None, np.ndarray | UnreadableImageError]


@dataclass(frozen=True)
class Prediction:
    """`path` is None for an image that was given in memory."""

    label: str
    confidence: float
    probabilities: Mapping[str, float] = field(repr=False)
    path: str | None = None


class Classifier:
    """What `afield.load` returns. It always computes in float32.

    Attributes:
        classes: The class names, in the order of the logits.
        sources: The domains that it was trained on.
        module: The torch module, from normalised images to logits.
    """

    def __init__(self, module: Method, card: ModelCard, device: str = "auto") -> None:
        self.device = choose_device(device)
        self.module = module.to(self.device)
        self.classes, self.sources = list(card.classes), list(card.sources)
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
        for path, outcome in self._outcomes(_expand(images)):
            if isinstance(outcome, UnreadableImageError):
                (on_unreadable or _warn)(outcome)
            else:
                best = int(outcome.argmax())
                probabilities = dict(zip(self.classes, outcome.tolist(), strict=True))
                yield Prediction(self.classes[best], float(outcome[best]), probabilities, path)

    def _outcomes(self, sources: Iterable[Any]) -> Iterator[_Outcome]:
        if not self.module.depends_on_batch:
            return self._in_batches(sources, scoring_order(self.module, 0)[1])
        listed = list(sources)
        order, size = scoring_order(self.module, len(listed))
        shuffled = list(self._in_batches((listed[place] for place in order), size))
        return (shuffled[place] for place in np.argsort(order))

    def _in_batches(self, sources: Iterable[Any], size: int) -> Iterator[_Outcome]:
        in_memory = threading.Lock()

        def decode(source: Any) -> np.ndarray:
            # A PIL image reads its file lazily, and the same one may be listed twice.
            with nullcontext() if isinstance(source, Path) else in_memory:
                return self.preprocessing(source)

        batches, ahead = chunks(sources, size), batches_ahead(self.device)
        for batch, results in map_batches(or_error(decode), batches, default_threads(), ahead):
            pixels = [result for result in results if isinstance(result, np.ndarray)]
            rows = iter(self._probabilities(pixels) if pixels else ())
            for source, result in zip(batch, results, strict=True):
                path = os.fspath(source) if isinstance(source, Path) else None
                yield path, next(rows) if isinstance(result, np.ndarray) else result

    def _probabilities(self, pixels: list[np.ndarray]) -> np.ndarray:
        with evaluating(self.module):
            logits = self.module(to_input(pixels, self.module.backbone.spec, self.device))
        return logits.softmax(dim=1).cpu().numpy()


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
    return Classifier(*load_model(run, backbone, method), device)


def predict(run: PathLike, images: Any, **options: Any) -> list[Prediction]:
    """`afield predict`: unreadable files are logged and left out. `options` are those of `load`."""
    return list(load(run, **options).stream(images))


def _expand(images: Any) -> Iterator[Any]:
    is_one = getattr(images, "ndim", 4) < 4 or hasattr(images, "read")
    if is_one or isinstance(images, str | bytes | os.PathLike | Image.Image):
        images = [images]
    if not isinstance(images, Iterable):
        raise AfieldError(f"Expected images or their paths, not {type(images).__name__}.")
    return chain.from_iterable(
        find_images([image]) if isinstance(image, str | os.PathLike) else [image]
        for image in images
    )


def _raise(error: UnreadableImageError) -> None:
    raise error


def _warn(error: UnreadableImageError) -> None:
    log.warning("%s It is skipped.", error)
