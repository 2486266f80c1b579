"""The stages of a run with `--tile`: a frozen backbone, a pooling of tiles, and a linear head."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from afield.data.images.raster import common_magnification
from afield.data.images.read import UnreadableImageError
from afield.data.images.tiles import Tiling, count_tiles
from afield.data.loading.threads import chunks, default_threads
from afield.errors import AfieldError, listing
from afield.inference.backends.torch import Classifier
from afield.inference.novelty import FeatureStatistics
from afield.inference.tiled import TiledImage, TileOutputs, score_tiles, tile_progress
from afield.metrics.multi_label import fit_thresholds
from afield.metrics.predictions import Predictions, accuracy, log_loss
from afield.models.backbone import set_precision
from afield.models.classifier import ClassifierModule
from afield.runs.fit import Fitted, Records
from afield.runs.inputs import RunInputs
from afield.runs.prepare import Prepared, PreparedData
from afield.runs.source_statistics import with_sources
from afield.runs.tile_marks import tile_marks
from afield.seeds import stream
from afield.training.mil import FOLDS, Bags, TiledHead, fit_tiled_head
from afield.training.selection import Validation

LEAST_PER_CLASS = 3
_SLIDES_MEASURED = 200


def check_tiles(run: Prepared) -> None:
    """Refuse, from the files' headers, what would run out of memory or of images to learn from."""
    training, limit = joined(run.split.train), run.settings.tiles.max_tiles
    if rare := rare_classes(run, training):
        raise AfieldError(
            f"--tile needs {LEAST_PER_CLASS} training images of each class, and {listing(rare)} "
            "has fewer. Add images, or leave the class out."
        )
    if (count := tiles_in(run, training, tiling_of(run))) > limit:
        size = 8e-9 * count * run.method.backbone.num_features
        raise AfieldError(
            f"The training images have {count:,} tiles, over the {limit:,} of tiles.max_tiles. "
            f"Use a larger --tile or fewer images; or raise the limit, which takes up to "
            f"{size:.1f} GB of memory."
        )


def rare_classes(run: PreparedData, indices: np.ndarray) -> list[str]:
    """Of single labels, the classes with too few images. A rare one of several is never given."""
    labels, classes = run.loader.labels[indices], run.metadata.classes
    if labels.ndim == 2:
        return []
    counts = np.bincount(labels, minlength=len(classes))
    return [name for name, count in zip(classes, counts, strict=True) if count < LEAST_PER_CLASS]


def fit_tiled(inputs: RunInputs, run: Prepared, on_records: Callable[[Records], None]) -> Fitted:
    """An interrupted run finds the tiles that it had done in the feature cache."""
    model, split, runtime = frozen_model(run), run.split, run.loader.runtime
    spec, tiling = model.module.backbone.spec, tiling_of(run)
    runtime.progress.say(
        f"Fitting a head on tiles of {tiling.size} pixels, with {spec.name} at {spec.image_size} "
        "pixels and no fine-tuning."
    )
    indices, bags = read_bags(
        inputs, run, model, joined(split.train), "Reading the training images"
    )
    pooling, head, logits = fit_head(run, bags)
    runtime.progress.say(_describe(pooling.top, pooling.background, bags))

    strata = np.unique(run.loader.strata[indices], return_inverse=True)[1]
    thresholds = None
    if bags.labels.ndim == 2:
        thresholds = fit_thresholds(logits, bags.labels)
    else:
        strata = bags.labels
    model = model.derive(head, parent=None, pooling=pooling, thresholds=thresholds)
    found = predict_tiled(run, model, split.validation, "Validating")
    pooled = np.stack([pooling(each) for each in bags.features])
    statistics = FeatureStatistics.fit(pooled, strata, int(strata.max()) + 1)
    metadata = replace(with_sources(run, statistics), pooling=pooling, thresholds=thresholds)

    found = {name: each.under(metadata.target) for name, each in found.items()}
    validation = Validation(
        {name: accuracy(each) for name, each in found.items()},
        {name: log_loss(each) for name, each in found.items()},
    )
    record = {"step": 0, "metrics": {}, "source_accuracy": validation.accuracies}
    record |= {"validation_accuracy": validation.accuracy, "validation_loss": validation.loss}
    on_records([record])
    return Fitted(model.module.eval(), 0, validation, [record], 0.0, metadata, found)


def frozen_model(run: Prepared) -> Classifier:
    """The run's backbone, under a head that is yet to be fitted."""
    module = ClassifierModule(run.method.backbone, len(run.metadata.classes))
    set_precision(module, "float32")
    return Classifier(module, run.metadata, str(run.loader.runtime.device))


def tiling_of(run: PreparedData) -> Tiling:
    """Slides are read at the training slides' magnification, wherever they were scanned."""
    tiles, catalogue = run.settings.tiles, run.screening.catalogue
    assert tiles.size is not None
    magnification = tiles.magnification
    if magnification is None and run.loader.reader.thread_safe:
        training = joined(run.split.train)
        sample = training[:: -(-len(training) // _SLIDES_MEASURED)].tolist()
        magnification = common_magnification(map(catalogue.source, sample))
    return Tiling(tiles.size, tiles.overlap, magnification, tiles.skip_empty)


def read_bags(
    inputs: RunInputs, run: PreparedData, model: Classifier, indices: np.ndarray, title: str
) -> tuple[np.ndarray, Bags]:
    """The readable images among `indices`, and their tiles' features."""
    own = tile_outputs(run, model, tiling_of(run), indices, title)
    parts = run.loader.runtime.distributed.gather(dict(own))
    found = {index: each for part in parts for index, each in part.items()}
    read = np.array(sorted(found))
    marks = tile_marks(inputs, run, found)
    features, groups = [found[index].features for index in read], groups_of(run, read)
    return read, Bags(features, run.loader.labels[read], groups, [marks.get(x) for x in read])


def groups_of(run: PreparedData, indices: np.ndarray) -> np.ndarray:
    """The split's, unless they are too few for folds, in all or in a class.

    A fixed camera can make all parts near-duplicates.
    """
    groups, labels = run.split.groups[indices], run.loader.labels[indices]
    classes = [labels == each for each in np.unique(labels)] if labels.ndim == 1 else []
    if len(set(groups)) < FOLDS or any(len(set(groups[x])) < LEAST_PER_CLASS for x in classes):
        groups = run.screening.digests[indices]
    return np.unique(groups, return_inverse=True)[1]


def fit_head(run: PreparedData, bags: Bags) -> TiledHead:
    classes, runtime, settings = run.metadata.classes, run.loader.runtime, run.settings
    how = tiling_of(run), settings.tiles.top, settings.train.seed
    with runtime.progress.task("Fitting the head", FOLDS * len(classes)) as advance:
        return runtime.distributed.on_main(lambda: fit_tiled_head(bags, classes, *how, advance))


def predict_tiled(
    run: PreparedData, model: Classifier, parts: Mapping[str, np.ndarray], title: str
) -> dict[str, Predictions]:
    """`predict_split`, for a tiled model."""
    pooling = model.metadata.pooling
    assert pooling is not None
    outputs = tile_outputs(run, model, pooling.tiling, joined(parts), title)
    own = {index: tiles.pooled(pooling)[:2] for index, tiles in outputs}
    found = {i: x for part in run.loader.runtime.distributed.gather(own) for i, x in part.items()}
    predictions = {}
    for name, indices in parts.items():
        if len(read := np.intersect1d(indices, list(found)).astype(int)):
            logits, features = map(np.stack, zip(*map(found.get, read), strict=True))
            predictions[name] = Predictions(read, run.loader.labels[read], logits, features)
    return predictions


def sample_tiles(
    run: PreparedData, tiling: Tiling, indices: np.ndarray, count: int, batch_size: int
) -> Iterator[tuple[list[int], list[np.ndarray]]]:
    """Like `Loader.pixels`, with a row for each of `count` random tiles of an image."""
    reader = run.loader.reader

    def draw(index: int) -> list[np.ndarray]:
        source, name = reader.catalogue.source(index), reader.catalogue.name(index)
        image = TiledImage(source, tiling, reader.preprocessing, name)
        return image.sample(count, stream("tiles", run.settings.train.seed, index))

    for read, drawn in run.loader.readable(draw, chunks(indices.tolist(), default_threads())):
        for index, tiles in zip(read, drawn, strict=True):
            yield from (([index] * len(batch), batch) for batch in chunks(tiles, batch_size))


def tiles_in(run: PreparedData, indices: np.ndarray, tiling: Tiling) -> int:
    """With the empty ones. An image with too many counts as unreadable."""
    catalogue, total = run.screening.catalogue, 0
    for index in indices.tolist():
        try:
            total += count_tiles(catalogue.source(index), tiling, catalogue.name(index))
        except UnreadableImageError as error:
            run.loader.reader.skip(index, error)
    return total


def joined(parts: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *parts.values()])


def tile_outputs(
    run: PreparedData, model: Classifier, tiling: Tiling, indices: np.ndarray, title: str
) -> Iterator[tuple[int, TileOutputs]]:
    """Those of this process's share of the readable images."""
    loader, catalogue = run.loader, run.screening.catalogue
    own = indices[loader.runtime.distributed.rank :: loader.runtime.distributed.size]

    def cut(index: int) -> TiledImage:
        source, name = catalogue.source(index), catalogue.name(index)
        return TiledImage(source, tiling, model.preprocessing, name).read_ahead()

    batches = loader.decode(cut, chunks(own.tolist(), default_threads()))
    images: Iterator[tuple[int, Any]] = (
        pair for batch in batches for pair in zip(*batch, strict=True)
    )
    with tile_progress(model, tiles_in(run, own, tiling), title, loader.runtime.progress) as step:
        for index, outcome in score_tiles(model, images, cached=True, advance=step):
            if isinstance(outcome, UnreadableImageError):
                loader.reader.skip(index, outcome)
            else:
                yield index, outcome


def _describe(top: int, background: tuple[str, ...], bags: Bags) -> str:
    pooled = {0: "all its tiles", 1: "its highest-scoring tile"}.get(top, f"its {top} best tiles")
    marked = sum(each is not None for each in bags.marks)
    return (
        f"An image is judged by {pooled}"
        + "".join(f", and is '{name}' if nothing else is found" for name in background)
        + (f". Boxes or masks marked the tiles of {marked:,} images." if marked and top else ".")
    )
