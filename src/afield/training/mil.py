"""Multiple-instance learning: a pooling and a head from tile features and image labels.

A scorer is fitted for each class in each of five folds. The head, the number of tiles to average
and the background class are then chosen on what the scorers make of images that they did not see.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from afield.data.images.tiles import Tiling
from afield.heads import Head, logistic_head
from afield.inference.pooling import TilePooling
from afield.metrics.folds import deal_folds
from afield.seeds import stream
from afield.targets import Target
from afield.training.tile_scorer import Bag, fit_scorer

FOLDS = 5
_TOPS = (1, 2, 4, 16)
_PROBE_PENALTY, _PROBE_WHITENING = 1e-2, 300


@dataclass(frozen=True, eq=False)
class Bags:
    """Labelled images as their tiles' features. Each field has an entry for each image.

    Attributes:
        labels: A class, or for several labels a row of 1, 0 and −1.
        groups: Images of one group are never on both sides of a fold.
        marks: Tiles × classes, as a `Bag` takes them, or None for an image with no annotation.
    """

    features: Sequence[np.ndarray]
    labels: np.ndarray
    groups: np.ndarray
    marks: Sequence[np.ndarray | None]


class TiledHead(NamedTuple):
    """`logits` are the cross-validated ones of the images that it was fitted to."""

    pooling: TilePooling
    head: Head
    logits: np.ndarray


def fit_tiled_head(
    bags: Bags,
    classes: Sequence[str],
    tiling: Tiling,
    top: int | None = None,
    seed: int = 0,
    advance: Callable[[int], None] = lambda count: None,
) -> TiledHead:
    """`top` is chosen if it is None. `advance` counts up to the classes times `FOLDS`."""
    target, labels = Target.of(bags.labels), bags.labels
    folds = folds_of(labels, bags.groups, seed)
    candidates = []
    if top != 0:
        scorers = _fold_scorers(bags, len(classes), folds, seed, advance)
        usual = np.median([len(each) for each in bags.features])
        tops = [top] if top else [each for each in _TOPS if each == 1 or 4 * each <= usual]
        for sought in _sought_classes(bags, scorers, folds):
            rows = [Head(each.weight[sought], each.bias[sought]) for each in scorers]
            background = tuple(name for c, name in enumerate(classes) if c not in sought)
            for count in tops:
                pooling = TilePooling(tiling, count, _mean(rows), target.multi_label, background)
                candidates.append(_with_head(pooling, rows, bags, folds, len(classes)))
    if top == 0 or (top is None and all(each is None for each in bags.marks)):
        means = np.stack([each.mean(axis=0) for each in bags.features])
        head, logits = cross_validated_probe(means, labels, len(classes), folds)
        candidates.append(TiledHead(TilePooling(tiling, 0, head), head, logits))
    # The simplest within a standard error of the best, since a few dozen images choose noisily.
    losses = np.array([_losses(each.logits, labels) for each in candidates])
    excess = losses - losses[losses.mean(axis=1).argmin()]
    is_close = excess.mean(axis=1) <= excess.std(axis=1) / np.sqrt(len(labels))
    return candidates[int(is_close.argmax())]


def folds_of(labels: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    return deal_folds(Target.of(labels).strata(labels), groups, FOLDS, seed)


def cross_validated_probe(
    features: np.ndarray, labels: np.ndarray, classes: int, folds: np.ndarray
) -> tuple[Head, np.ndarray]:
    """A linear probe on one feature for each image, and its cross-validated logits."""

    def fit(kept: np.ndarray) -> Head:
        return logistic_head(
            features[kept], labels[kept], classes, _PROBE_PENALTY, _PROBE_WHITENING
        )

    scores = np.zeros((len(labels), classes))
    for fold in (folds == each for each in np.unique(folds)):
        scores[fold] = fit(~fold)(features[fold])
    return _calibrated(fit(folds >= 0), scores, labels, classes)


def _fold_scorers(
    bags: Bags, classes: int, folds: np.ndarray, seed: int, advance: Callable[[int], None]
) -> list[Head]:
    """For each fold, a row for each class, fitted without that fold's images."""
    mean, whitening = _whitening(bags.features)
    whitened = [(each - mean) @ whitening for each in bags.features]
    has, scorers = _indicators(bags.labels, classes), []

    def bag(image: int, label: int) -> Bag:
        marks = bags.marks[image]
        own = marks[:, label] if marks is not None and (marks[:, label] == 1).any() else None
        return Bag(whitened[image], bool(has[image, label]), own)

    for fold in range(folds.max() + 1):
        rows = []
        for label in range(classes):
            # With no other image known, one that has no say gives the scorer its width.
            images = np.flatnonzero((folds != fold) & (has[:, label] >= 0)).tolist() or [0]
            rows.append(fit_scorer([bag(x, label) for x in images], stream("tiles", seed, fold)))
            advance(1)
        weight = np.concatenate([each.weight for each in rows]) @ whitening.T
        bias = np.concatenate([each.bias for each in rows]) - weight @ mean
        scorers.append(Head(weight.astype(np.float32), bias.astype(np.float32)))
    return scorers


def _whitening(features: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The mean of all the tiles, and a matrix that evens out their larger variances."""
    count = sum(map(len, features))
    mean = np.float32(1 / count) * np.sum([each.sum(axis=0) for each in features], axis=0)
    scatter = np.zeros((len(mean), len(mean)))
    for centred in (each - mean for each in features):
        scatter += centred.T @ centred
    variances, axes = np.linalg.eigh(scatter / count)
    # Shrinkage by the mean variance, unless a few directions make up that mean.
    upper = np.quantile(variances[variances >= 1e-6 * variances.max()], 0.75)
    scales = np.sqrt(variances.clip(0) + (min(variances.mean(), 3 * upper) or 1))
    return mean, (axes / scales).astype(np.float32)


def _sought_classes(bags: Bags, scorers: list[Head], folds: np.ndarray) -> Iterator[list[int]]:
    """All but the class that its best tile tells least of, which no tile may show; then all.

    Where boxes or masks leave a class unmarked, the background is such a class. A scorer for it
    could only learn what happens to go with it.
    """
    every = list(range(len(scorers[0].bias)))
    if bags.labels.ndim == 1:
        pairs = zip(bags.features, folds, strict=True)
        best = np.stack([scorers[fold](tiles).max(axis=0) for tiles, fold in pairs])
        has = _indicators(bags.labels, len(every)) == 1
        gaps = [best[own, c].mean() - best[~own, c].mean() for c, own in enumerate(has.T)]
        marked = {c for x in bags.marks if x is not None for c in np.nonzero(x == 1)[1].tolist()}
        unmarked = [label for label in every if label not in marked]
        background = min(unmarked or every, key=gaps.__getitem__)
        yield [label for label in every if label != background]
        if marked and unmarked:
            return
    yield every


def _with_head(
    pooling: TilePooling, scorers: list[Head], bags: Bags, folds: np.ndarray, classes: int
) -> TiledHead:
    """The head reads only the scorers' directions, which far more tiles than images have set."""
    own = [replace(pooling, scorer=scorer) for scorer in scorers]
    *by_fold, final = (
        each.scorer(np.stack([each(tiles) for tiles in bags.features])) for each in (*own, pooling)
    )
    scores = np.array(by_fold)[folds, np.arange(len(folds))]
    # The mean scorer has less noise than those that the head is calibrated on, so its best tiles
    # score lower. Left so, every image would lean to the background class.
    first = pooling.scorer.shifted(np.mean(by_fold - final, axis=(0, 1)))
    return TiledHead(pooling, *_calibrated(first, scores, bags.labels, classes))


def _calibrated(
    first: Head, scores: np.ndarray, labels: np.ndarray, classes: int
) -> tuple[Head, np.ndarray]:
    """`first` and then a regression on its cross-validated `scores`, and their logits."""
    second = logistic_head(scores, labels, classes, 0.25 / len(labels))
    return Head(second.weight @ first.weight, second(first.bias)), second(scores)


def _mean(heads: Sequence[Head]) -> Head:
    return Head(*(np.mean([getattr(x, part) for x in heads], 0) for part in ("weight", "bias")))


def _indicators(labels: np.ndarray, classes: int) -> np.ndarray:
    return labels if labels.ndim == 2 else np.eye(classes, dtype=np.int8)[labels]


def _losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each image's cross-entropy. Every class weighs alike, as it does in the head."""
    target = Target.of(labels)
    losses = [target.loss(row[None], own[None]) for row, own in zip(logits, labels, strict=True)]
    return np.divide(losses, 1 if target.multi_label else np.bincount(labels)[labels])
