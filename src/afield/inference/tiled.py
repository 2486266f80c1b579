"""Scoring images tile by tile, in either runtime. Nothing here imports torch."""

import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from afield.data.images.preprocess import Preprocessing, resize
from afield.data.images.raster import open_raster
from afield.data.images.read import UnreadableImageError
from afield.data.images.tiles import Box, Tiling, count_tiles, iter_tiles
from afield.data.loading.threads import chunks
from afield.inference.pooling import TilePooling
from afield.inference.prediction import TileBox
from afield.progress import Progress
from afield.targets import Target

if TYPE_CHECKING:
    from afield.inference.predictor import Predictor, Scored

Tag = TypeVar("Tag")
Advance = Callable[[int], None]

MOST_BOXES = 8
_READ_AHEAD = 512  # Tiles. A photo is then cut on a decoding thread, and a slide as it is scored.
_TILES_FOR_ESTIMATE = 1000  # For fewer, timing a batch would be a noticeable part of the work.


class _Cut(NamedTuple):
    place: int  # In the grid, where empty tiles count too.
    box: Box
    pixels: np.ndarray


@dataclass
class TiledImage:
    """An image's tiles at the input size, to be iterated once. Nothing is read before that.

    Attributes:
        change: Applied to each tile's pixels.
        whole_only: Whether a truncated file is unreadable.
        size: The upright image's width and height, once it has been opened.
    """

    source: Any
    tiling: Tiling
    how: Preprocessing
    name: str | None = None
    change: Callable[[np.ndarray], np.ndarray] = np.asarray
    whole_only: bool = False
    size: tuple[int, int] = field(default=(0, 0), init=False)
    _started: Iterator[_Cut] | None = field(default=None, init=False)

    def __iter__(self) -> Iterator[_Cut]:
        tiles, self._started = self._started or self._cut(), None
        return tiles

    def read_ahead(self) -> Self:
        """Cut the first tiles on this thread."""
        tiles = self._cut()
        self._started = chain(list(islice(tiles, _READ_AHEAD)), tiles)
        return self

    def sample(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """The pixels of `count` random tiles."""
        return [tile.pixels for tile in heapq.nsmallest(count, self, lambda tile: rng.random())]

    def _cut(self) -> Iterator[_Cut]:
        how = self.how
        with open_raster(
            self.source, intensity=how.intensity, channels=how.channels, name=self.name
        ) as raster:
            if self.whole_only and raster.truncated:
                raise UnreadableImageError(f"Cannot read {raster.name}: the file is truncated.")
            self.size = raster.size
            for place, box, image in iter_tiles(raster, self.tiling):
                yield _Cut(place, box, self.change(np.asarray(resize(image, how.size))))


class TileOutputs(NamedTuple):
    """A row for each of an image's tiles, and its `size`. A box is left, top, right, bottom."""

    boxes: np.ndarray
    logits: np.ndarray
    features: np.ndarray
    size: tuple[int, int]

    def pooled(self, pooling: TilePooling) -> tuple[np.ndarray, np.ndarray, "TileOutputs"]:
        """The image's logits and features, and the tiles that may be shown for it."""
        chosen = shown = pooling.chosen(self.features)
        if pooling.top:
            shown = np.unique(pooling.ranked(self.features, max(pooling.top, MOST_BOXES)))
        best = TileOutputs(
            self.boxes[shown], self.logits[shown], np.zeros((len(shown), 0)), self.size
        )
        return self.logits[chosen].mean(axis=0), self.features[chosen].mean(axis=0), best

    def deciding(self, target: Target, labels: Iterable[int]) -> tuple[TileBox, ...]:
        """For each label its likeliest tile, and the others that would get it by themselves."""
        odds, present = target.log_probabilities(self.logits), target.present(self.logits)
        found = []
        for label in labels:
            agree = target.predict(self.logits) == label if present is None else present[:, label]
            order = np.argsort(-odds[:, label], kind="stable")
            places = [order[0], *order[1:][agree[order[1:]]]]
            found += [(rank, -odds[x, label], x, label) for rank, x in enumerate(places)]
        return tuple(
            TileBox._make([*self.boxes[place].tolist(), target.classes[label], math.exp(-loss)])
            for _, loss, place, label in sorted(found)[:MOST_BOXES]
        )


def score_tiles(
    model: "Predictor",
    images: Iterable[tuple[Tag, TiledImage | UnreadableImageError]],
    *,
    cached: bool = False,
    advance: Advance = lambda count: None,
) -> Iterator[tuple[Tag, TileOutputs | UnreadableImageError]]:
    """Each image's tag and outputs, in order.

    No batch mixes images, so an image's outputs and its keys in the cache depend on it alone.
    """
    size = model.scoring_order(0)[1]

    def batches() -> Iterator[tuple[Any, list[np.ndarray]]]:
        for tag, image in images:
            reached = 0
            try:
                if isinstance(image, UnreadableImageError):
                    raise image
                for batch in chunks(image, size):
                    places, boxes, pixels = zip(*batch, strict=True)
                    yield (boxes, places[-1] + 1 - reached), list(pixels)
                    reached = places[-1] + 1
            except UnreadableImageError as error:
                yield _End(tag, error), []
            else:
                yield _End(tag, image.size), []

    parts: list[tuple[np.ndarray, ...]] = []
    for about, logits, features in model.extract(batches(), cached=cached):
        if isinstance(about, _End):
            if isinstance(about.outcome, UnreadableImageError):
                yield about.tag, about.outcome
            else:
                boxes, logits, features = map(np.concatenate, zip(*parts, strict=True))
                yield about.tag, TileOutputs(boxes, logits, features, about.outcome)
            parts = []
        else:
            parts.append((np.array(about[0]), logits, features))
            advance(about[1])


def score_pooled(
    model: "Predictor", decoded: Iterable[Any], **how: Any
) -> Iterator["Scored | UnreadableImageError"]:
    """`Predictor.map`'s outcomes, for errors and for pairs of a `TiledImage` and a value."""
    pooling = model.metadata.pooling
    assert pooling is not None
    images: Iterable[Any] = (x[::-1] if isinstance(x, tuple) else (None, x) for x in decoded)
    value: Any
    for value, tiles in score_tiles(model, images, **how):
        yield (*tiles.pooled(pooling), value) if isinstance(tiles, TileOutputs) else tiles


class _End(NamedTuple):
    tag: Any
    outcome: tuple[int, int] | UnreadableImageError


def total_tiles(sources: Iterable[Any], tiling: Tiling) -> int:
    """From the headers, so with the empty tiles. An unreadable image has none."""
    total = 0
    for source in sources:
        if isinstance(source, Path) and not source.is_file():  # A pipe can be read only once.
            continue
        with suppress(UnreadableImageError):
            total += count_tiles(source, tiling)
    return total


@contextmanager
def tile_progress(
    model: "Predictor", tiles: int, title: str, progress: Progress
) -> Iterator[Advance]:
    """A bar that counts tiles, after an estimate of the time that they take."""
    if progress.shown and tiles >= _TILES_FOR_ESTIMATE:
        seconds = round(tiles * _seconds_per_tile(model))
        progress.say(
            f"{title}: {tiles:,} tiles, about {timedelta(seconds=seconds)}, and less for those "
            "that are empty or cached."
        )
    with progress.task(f"{title} (tiles)", tiles) as advance:
        yield advance


def _seconds_per_tile(model: "Predictor") -> float:
    blank = model.preprocessing(np.zeros((1, 1, 3), np.uint8))
    batch: Sequence[np.ndarray] = [blank] * model.scoring_order(0)[1]
    list(model.extract([(None, batch[:1])]))  # A first call is slow.
    began = time.perf_counter()
    list(model.extract([(None, batch)]))
    return (time.perf_counter() - began) / len(batch)
