"""From images to predictions, whichever runtime computes the network. It imports no torch."""

import copy
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress, tee
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from afield.config.options import Assignments, parse_assignments
from afield.config.sizes import ImageSize
from afield.data.catalogue import Columns
from afield.data.images.read import UnreadableImageError
from afield.data.images.video import is_video, read_frames
from afield.data.loading.threads import chunks, default_threads, map_batches, or_error
from afield.data.readers.unlabelled import Listed, list_images
from afield.data.settings import data_settings
from afield.errors import AfieldError
from afield.heads import Head
from afield.inference.metadata import ModelMetadata
from afield.inference.prediction import Prediction, PredictionList, TileBox
from afield.inference.tiled import (
    Advance,
    TiledImage,
    TileOutputs,
    score_pooled,
    tile_progress,
    total_tiles,
)
from afield.progress import Progress
from afield.targets import Target

log = logging.getLogger(__name__)

Tag = TypeVar("Tag")
Batches = Iterable[tuple[Tag, Sequence[np.ndarray]]]
OnUnreadable = Callable[[UnreadableImageError], None]
Input = np.ndarray | TiledImage  # An image's preprocessed pixels, or a tiled model's tiles.
Decoded = tuple[Input, Any]  # That, and a value to pass along.
# Its logits, its features, its best tiles and that value.
Scored = tuple[np.ndarray, np.ndarray, TileOutputs | None, Any]

ID_LENGTH = 16  # Hexadecimal digits of a SHA-256.


class Output(NamedTuple):
    """What the network makes of one image, before the temperature. `tiles` are its best ones."""

    path: str | None
    logits: np.ndarray
    features: np.ndarray
    tiles: TileOutputs | None = None


class _Frame(NamedTuple):
    """A video's frame, preprocessed at once so that a batch does not hold whole frames."""

    pixels: Input
    path: str


_Outcome = Output | UnreadableImageError


class Predictor(ABC):
    """A trained model, as `afield.load` returns it.

    Attributes:
        classes: The class names, in the order of the logits.
        sources: The domains that it was trained on.
        temperature: What the logits are divided by, to give the probabilities.
        rule: The decision rule that `afield.calibrate` has stored, if any.
        adapted: Whether `afield.adapt` has fitted it to a new domain.
        depends_on_batch: Whether an image's prediction depends on the others in its batch.
        path: The file that it was loaded from.
        metadata: All that it knows beside its weights.
        precision: "float32", or "int8" for a quantized ONNX file.
        file_name: What its file is called in a run folder.
    """

    file_name: ClassVar[str]
    precision = "float32"
    depends_on_batch = False
    _batches_ahead = 0

    def __init__(
        self, metadata: ModelMetadata, image_size: ImageSize, num_features: int, path: Path | None
    ) -> None:
        self.path, self.num_features = path, num_features
        self._id: str | None = None
        self._adopt(metadata, image_size)

    def _adopt(self, metadata: ModelMetadata, image_size: ImageSize) -> None:
        self.metadata = metadata
        self.classes, self.sources = list(metadata.classes), list(metadata.sources)
        self.temperature, self.rule = metadata.temperature, metadata.rule
        self.adapted = metadata.adapted
        self.preprocessing = metadata.preprocessing(image_size)

    @property
    def model_id(self) -> str:
        """A hash of the weights and metadata. A float32 export has the id of its run."""
        self._id = self._id or self._digest()[:ID_LENGTH]
        return self._id

    @property
    def target(self) -> Target:
        """What its logits mean."""
        return replace(self.metadata, temperature=self.temperature, rule=self.rule).target

    def require_one_label(self, purpose: str) -> None:
        """Refuse a multi-label model."""
        if self.target.multi_label:
            raise AfieldError(
                f"{purpose} needs a model that predicts one class for each image, and this model "
                "is multi-label. Train one for a single label, with --set data.positive=LABEL."
            )

    def require_whole_images(self, purpose: str) -> None:
        """Refuse a tiled model."""
        if self.metadata.pooling is not None:
            raise AfieldError(
                f"{purpose} needs a model of whole images, and this one was trained with --tile."
            )

    @property
    @abstractmethod
    def head(self) -> Head | None:
        """The linear head that gives the logits of the features. None if it predicts otherwise."""

    def derive(self, head: Head | None = None, **changes: Any) -> Self:
        """A copy with another head, or other fields of `metadata`, whose parent is this model."""
        metadata = replace(self.metadata, **{"parent": self.model_id, **changes})
        if head is not None and self.head is None:
            raise AfieldError("This model has no linear head to replace: it predicts its own way.")
        rows = len(self.classes) if head is None else len(head.bias)
        if rows != len(metadata.classes) or (head and head.weight.shape[1] != self.num_features):
            raise ValueError("The head does not fit the model's features and classes.")
        return self._with(metadata, head)

    def with_settings(self, set: Assignments) -> Self:
        """This model, reading images as `data.intensity` and `data.channels` say, if they are set.

        It keeps its id and path. What is derived from it is saved with those settings. A decision
        rule still applies, but states no guarantee: that was measured on other pixels.
        """
        given = parse_assignments(set)
        if not (names := [name for name in ("intensity", "channels") if f"data.{name}" in given]):
            return self
        changes = {name: getattr(data_settings(given, "a prediction"), name) for name in names}
        if all(getattr(self.metadata, name) == value for name, value in changes.items()):
            return self
        model, rule = copy.copy(self), self.rule and replace(self.rule, about={})
        model._id = self.model_id
        model._adopt(replace(self.metadata, rule=rule, **changes), self.preprocessing.size)
        return model

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write it to a file of the kind that `file_name` has."""

    @abstractmethod
    def _with(self, metadata: ModelMetadata, head: Head | None) -> Self: ...

    @abstractmethod
    def _digest(self) -> str: ...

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

        A video gives one for each frame, with `frame` and `seconds` in its `columns`.

        An unreadable image is an error here, so that results never slip out of line with inputs.
        """
        return PredictionList(self.stream(images, on_unreadable=refuse))

    def stream(
        self,
        images: Any,
        on_unreadable: OnUnreadable | None = None,
        *,
        novelty: bool = True,
        **how: Any,
    ) -> Iterator[Prediction]:
        """Like `predict`, but lazy. An unreadable image is logged, or handed over, and left out.

        `how` is for `map`.
        """
        listed, ahead = tee(self._with_frames(list_images(images)))
        features = novelty or self.metadata.marks_unknown
        outcomes = self._outcomes((each.image for each in ahead), features=features, **how)
        for outcome, source in zip(outcomes, listed, strict=True):
            if isinstance(outcome, UnreadableImageError):
                (on_unreadable or _warn)(outcome)
            else:
                yield self.decide(outcome, novelty=novelty, columns=source.columns)

    def prepare(self, source: Any, name: str | None = None) -> Input:
        """An image as `score` takes it: its pixels at the input size, or a tiled model's tiles."""
        if (pooling := self.metadata.pooling) is None:
            return self.preprocessing(source)
        return TiledImage(source, pooling.tiling, self.preprocessing, name).read_ahead()

    def score(self, pixels: Sequence[Any]) -> Iterator[Output]:
        """The outputs for images that have been through `prepare`.

        A tiled model takes pixels from `preprocessing` for an image of one tile.
        """
        if any(isinstance(each, TiledImage) for each in pixels):
            for outcome in score_pooled(self, ((each, None) for each in pixels)):
                if isinstance(outcome, UnreadableImageError):
                    raise outcome
                yield Output(None, *outcome[:3])
            return
        batches = ((None, batch) for batch in chunks(pixels, self.scoring_order(0)[1]))
        for _, logits, features in self.extract(batches):
            yield from (Output(None, *rows) for rows in zip(logits, features, strict=True))

    @contextmanager
    def progress(
        self, title: str, sources: Iterable[Any], count: int | None, shown: bool
    ) -> Iterator[tuple[Advance, dict[str, Any]]]:
        """What to call for each image done, and keywords for `map`. A tiled model counts tiles."""
        if (pooling := self.metadata.pooling) is None or not shown:
            with Progress(shown).task(title, count) as advance:
                yield advance, {}
        else:
            tiles = total_tiles(sources, pooling.tiling)
            with tile_progress(self, tiles, title, Progress()) as advance:
                yield (lambda images: None), {"advance": advance}

    def decide(
        self, output: Output, *, novelty: bool = True, columns: Mapping[str, Any] | None = None
    ) -> Prediction:
        """The prediction for the network's output. Every way of predicting ends here."""
        target, logits = self.target, output.logits[None]
        (probabilities,), ((best,), (review,)) = target.probabilities(logits), target.decide(logits)
        score = self.metadata.novelty(output.features) if novelty else None
        unknown = self.metadata.unknown(output.features)
        present = target.present(logits)
        return Prediction(
            self.classes[best],
            float(probabilities[best]),
            dict(zip(self.classes, probabilities.tolist(), strict=True)),
            output.path,
            None if score is None else float(score),
            bool(review or unknown),
            columns=columns,
            unknown=None if unknown is None else bool(unknown),
            labels=None if present is None else list(compress(self.classes, present[0])),
            boxes=self.boxes(output.logits, output.tiles),
        )

    def boxes(self, logits: np.ndarray, tiles: TileOutputs | None) -> tuple[TileBox, ...] | None:
        """The tiles that speak for what an image's logits say. None if the model is not tiled."""
        if tiles is None or (pooling := self.metadata.pooling) is None:
            return None
        target = self.target
        present = target.present(logits[None])
        labels = target.predict(logits[None]) if present is None else np.flatnonzero(present)
        sought = (x for x in labels.tolist() if self.classes[x] not in pooling.background)
        return tiles.deciding(target, sought)

    def embed(self, images: Any) -> np.ndarray:
        """The features that the head classifies: a float32 row for each of `predict`'s images."""
        rows = [output.features for output in self.outputs(images, refuse)]
        return np.array(rows, np.float32).reshape(len(rows), self.num_features)

    def outputs(
        self, images: Any, on_unreadable: OnUnreadable | None = None, *, cached: bool = False
    ) -> Iterator[Output]:
        """Like `stream`, but with logits and features. `cached` uses the feature cache."""
        for outcome in self._outcomes((each.image for each in list_images(images)), cached=cached):
            if isinstance(outcome, UnreadableImageError):
                (on_unreadable or _warn)(outcome)
            else:
                yield outcome

    def map(
        self, decode: Callable[[Tag], Decoded], items: Iterable[Tag], **how: Any
    ) -> Iterator[Scored | UnreadableImageError]:
        """Decode the items on threads and score them in batches. The outcomes are in their order.

        Args:
            how: `serial` decodes on this thread. `advance` is told of a tiled model's tiles.
                The rest is for `extract`.
        """
        if self.metadata.pooling is not None:
            threads = 0 if how.pop("serial", False) else default_threads()
            batches = chunks(items, threads or 1)
            decoded = map_batches(or_error(decode), batches, threads, self._batches_ahead)
            how.pop("features", None)  # The pooling needs them.
            return score_pooled(self, (each for _, batch in decoded for each in batch), **how)
        if not self.depends_on_batch:
            return self._in_batches(decode, items, self.scoring_order(0)[1], **how)
        listed = list(items)
        order, size = self.scoring_order(len(listed))
        shuffled = list(self._in_batches(decode, (listed[place] for place in order), size, **how))
        return (shuffled[place] for place in np.argsort(order))

    def _in_batches(
        self, decode: Callable, items: Iterable, size: int, serial: bool = False, **how: bool
    ) -> Iterator[Scored | UnreadableImageError]:
        threads = 0 if serial else default_threads()
        decoded = map_batches(or_error(decode), chunks(items, size), threads, self._batches_ahead)

        def split(results: list[Any]) -> tuple[list[Any], list[np.ndarray]]:
            # The tags hold no pixels, since the cache may keep many of them waiting.
            tags = [each[1:] if isinstance(each, tuple) else each for each in results]
            return tags, [each[0] for each in results if isinstance(each, tuple)]

        for tags, logits, features in self.extract((split(x) for _, x in decoded), **how):
            rows = zip(logits, features, strict=True)
            yield from ((*next(rows), None, x[0]) if isinstance(x, tuple) else x for x in tags)

    def _with_frames(self, listed: Iterable[Listed]) -> Iterator[Listed]:
        """With each video replaced by its frames, and by an error where it is damaged."""
        for each in listed:
            if not is_video(each.image):
                yield each
                continue
            try:
                for number, seconds, pixels in read_frames(each.image):
                    row = Columns(each.columns or {}, frame=number, seconds=seconds)
                    yield Listed(_Frame(self.prepare(pixels), os.fspath(each.image)), row)
            except UnreadableImageError as error:
                yield Listed(error, each.columns)

    def _outcomes(self, sources: Iterable[Any], **how: Any) -> Iterator[_Outcome]:
        in_memory = threading.Lock()

        def decode(source: Any) -> Decoded:
            if isinstance(source, UnreadableImageError):
                raise source
            if isinstance(source, _Frame):
                return source
            if isinstance(source, Path):
                return self.prepare(source), os.fspath(source)
            with in_memory:  # A PIL image reads its file lazily, and may be listed twice.
                return self.prepare(source), None

        for outcome in self.map(decode, sources, **how):
            yield Output(outcome[3], *outcome[:3]) if isinstance(outcome, tuple) else outcome


def refuse(error: UnreadableImageError) -> None:
    """An `on_unreadable` that makes an unreadable image an error."""
    raise error


def _warn(error: UnreadableImageError) -> None:
    log.warning("%s It is skipped.", error)
