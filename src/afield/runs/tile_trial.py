"""Noticing that the images shrink a great deal, and trying tiles on the sources."""

import logging
import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from afield.config.sizes import area, width_height
from afield.data.images.raster import stated_geometry
from afield.data.images.read import UnreadableImageError
from afield.inference.scoring import predict_split
from afield.metrics.predictions import Predictions
from afield.runs.choose import Choice
from afield.runs.inputs import RunInputs
from afield.runs.prepare import FOR_TILES, Prepared, allows_tiles, rebuilt, with_model
from afield.runs.settings import Settings
from afield.runs.tiled import (
    LEAST_PER_CLASS,
    fit_head,
    frozen_model,
    groups_of,
    joined,
    rare_classes,
    read_bags,
)
from afield.seeds import stream
from afield.targets import Target
from afield.training.head import even_sample
from afield.training.mil import cross_validated_probe, folds_of

log = logging.getLogger(__name__)

MOST_SHRINK = 8
_SIZES_READ = 40
_GOOD_ENOUGH = 0.95
_STANDARD_ERRORS = 1.65


def try_tiles(
    inputs: RunInputs, requested: Settings, run: Prepared, detects: bool
) -> tuple[Prepared, list[Choice]]:
    """The run to go on with: one with tiles, if they clearly beat whole images on the sources.

    Both get a linear head on frozen features, and are cross-validated on the same folds.
    """
    budget, size = run.settings.tiles.budget, run.method.backbone.spec.image_size
    if not budget or run.settings.tiles.size:
        return run, []
    sources = joined(run.split.train), joined(run.split.validation)
    sizes, side = _sizes(run, indices := np.concatenate(sources)), math.isqrt(area(size))
    width, height = sizes[np.argsort(sizes.max(axis=1))[len(sizes) // 2]]
    # An oblong input still loses the detail, unless it is about as large as the images.
    if max(width, height) <= max(MOST_SHRINK * side, 2 * max(width_height(size))):
        return run, []
    start = f"The images, of about {width} x {height} pixels, shrink to {size}"
    tiles = _tile_sizes(side, max(width, height))
    counts = {x: round(len(indices) * np.ceil(sizes / x).prod(axis=1).mean()) for x in tiles}
    tile = next((x for x in tiles if counts[x] <= budget), None)

    def kept(reason: str, say: bool = False) -> tuple[Prepared, list[Choice]]:
        (run.loader.runtime.progress.say if say else log.warning)(text := f"{start}. {reason}")
        return run, [Choice(settings={}, reason=text)]

    advice = f"If small details matter, pass --tile {tile or tiles[0]}."
    if detects:
        return kept(f"An anomaly detector has no labels to try tiles on. {advice}")
    if cause := _what_rules_out_tiles(run):
        return kept(f"Tiles were not tried, because {cause}. {advice}")
    whole = _whole_images(run)
    if (before := _balanced_hits(whole).mean()) >= _GOOD_ENOUGH:
        return kept(f"Tiles were not tried, because whole images score {before:.0%}.", say=True)
    if tile is None:
        return kept(
            f"Whole images score {before:.0%}. Tiles were not tried, because even those of "
            f"{tiles[-1]} pixels are {counts[tiles[-1]]:,}, over the {budget:,} of tiles.budget. "
            f"{advice}"
        )

    values = FOR_TILES | {"tiles.size": tile, "model.image_size": requested.model.image_size}
    tiled = with_model(*rebuilt(run, values, inputs.module))
    run.loader.runtime.progress.say(f"{start}, so tiles of {tile} are tried.")
    read, bags = read_bags(inputs, tiled, frozen_model(tiled), indices, "Trying tiles")
    found = Predictions(read, bags.labels, fit_head(tiled, bags).logits, np.zeros((len(read), 0)))
    _, *rows = np.intersect1d(found.indices, whole.indices, return_indices=True)
    new, old = (_balanced_hits(x.take(own)) for x, own in zip((found, whole), rows, strict=True))
    scores = (
        f"Cross-validated on the sources, tiles of {tile} pixels score {new.mean():.0%} and whole "
        f"images {old.mean():.0%}"
    )
    if (new - old).mean() <= _STANDARD_ERRORS * (new - old).std() / np.sqrt(len(new)):
        smaller = f" If smaller details matter, pass --tile {tiles[0]}." * (tile > tiles[0])
        return kept(f"{scores}, which is no clear gain, so it keeps whole images.{smaller}", True)
    reason = f"{start}. {scores}, so it uses tiles. Set tiles.budget=0 to keep whole images."
    run.loader.runtime.progress.say(reason)
    return tiled, [Choice(settings={"tiles.size": tile}, reason=reason)]


def _sizes(run: Prepared, indices: np.ndarray) -> np.ndarray:
    """The width and height of some of the images, spread over them all."""
    found = [(1, 1)]
    for index in indices[:: -(-len(indices) // _SIZES_READ)].tolist():
        with suppress(UnreadableImageError):
            found.append(stated_geometry(run.screening.catalogue.source(index))[0])
    return np.array(found[1:] or found)


def _tile_sizes(side: int, longest: int) -> list[int]:
    """Powers of two, from the one nearest the input's side, that shrink far less than images do."""
    first = 2 ** round(math.log2(side))
    sizes = (first * 2**step for step in range(4))
    return [x for x in sizes if x == first or (x <= MOST_SHRINK * side and 4 * x <= longest)]


def _what_rules_out_tiles(run: Prepared) -> str | None:
    settings = run.settings
    if not allows_tiles(settings):
        return "they take no --method or --stylize"
    if run.schedule.steps and settings.given & {"train.steps", "train.epochs"}:
        return "--steps asks for fine-tuning, which they do not have"
    if run.schedule.steps and run.method.backbone.spec.pretraining == "none":
        return "they need a pretrained backbone"
    if rare_classes(run, joined(run.split.train)):
        return f"a class has fewer than {LEAST_PER_CLASS} training images"
    return None


def _whole_images(run: Prepared) -> Predictions:
    """A linear probe's cross-validated logits, on a sample of the source images."""
    split, seed = run.split, run.settings.train.seed
    parts = {x: np.r_[own, split.validation.get(x, own[:0])] for x, own in split.train.items()}
    sample = even_sample(parts, run.loader.strata, run.settings.head.images, stream(seed, "tiles"))
    found = predict_split(run.method, run.loader, sample, "Trying whole images", features=True)
    seen = Predictions.join(found.values())
    folds = folds_of(seen.labels, groups_of(run, seen.indices), seed)
    probe = cross_validated_probe(seen.features, seen.labels, len(run.metadata.classes), folds)
    return replace(seen, logits=probe[1])


def _balanced_hits(found: Predictions) -> np.ndarray:
    """A number for each image, whose mean is the balanced accuracy."""
    target, labels = Target.of(found.labels), found.labels
    present = target.present(found.logits)
    hits = found.correct[:, None] if present is None else present == labels
    sides = labels[:, None] if present is None else 2 * np.arange(labels.shape[1]) + labels
    known = np.reshape(labels >= 0, sides.shape)
    counts = np.bincount(sides[known])
    weights = np.where(
        known, len(labels) / np.count_nonzero(counts) / counts.clip(1)[sides * known], 0
    )
    return (hits * weights).sum(axis=1)
