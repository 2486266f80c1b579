"""A linear scorer of tiles for one class, learnt from labels on whole images. NumPy alone.

Every tile of an image without the class is a negative. An image with it has a witness, a tile that
shows it, and the witnesses are found as in MI-SMF (Zare, Jiao and Glenn, 2018): in whitened
features, each image picks the tile that best matches the picks of the others. A logistic
regression then sets them against the negatives, the hardest among them, since one false alarm in
hundreds of tiles makes an image wrong.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from afield.heads import Head
from afield.inference.novelty import unit

_ROUNDS, _MINING_ROUNDS = 6, 2
_RANDOM_NEGATIVES, _HARD_NEGATIVES = 2000, 1000
_EXEMPLARS, _MOST_BAGS = 128, 32  # For choosing where the search starts.
_INVERSE_PENALTY = 0.01
_LOW_SCORE = -30.0


class Bag(NamedTuple):
    """An image's whitened tile features, and whether the image has the class.

    `marks` is from its boxes or masks: 1 for a tile that shows the class, 0 for one that is free of
    it, and −1 for one that they only graze.
    """

    tiles: np.ndarray
    positive: bool
    marks: np.ndarray | None = None


def fit_scorer(bags: Sequence[Bag], rng: np.random.Generator) -> Head:
    """One row, in log-odds. Without both kinds of image, it gives every tile a low score."""
    bags = [bags[place] for place in rng.permutation(len(bags))]
    marked = [bag for bag in bags if bag.positive and bag.marks is not None]
    unmarked = [bag.tiles for bag in bags if bag.positive and bag.marks is None]
    negatives = [bag.tiles for bag in bags if not bag.positive]
    if not negatives or len(negatives) == len(bags):
        return Head(np.zeros((1, bags[0].tiles.shape[1])), np.full(1, _LOW_SCORE))
    contrast = negatives[:_MOST_BAGS]
    negatives += [bag.tiles[bag.marks == 0] for bag in marked]
    known = [bag.tiles[bag.marks == 1] for bag in marked]
    count = sum(map(len, negatives))
    usual = _rows(negatives, rng.permutation(count)[:_RANDOM_NEGATIVES])
    witnesses = find_witnesses(unmarked, known, contrast, usual.mean(axis=0))
    positives = [*known, *witnesses[:, None]]
    weight, hard = witnesses.sum(axis=0) + sum(x.mean(axis=0) for x in known), np.zeros(0, int)
    weight -= len(positives) * usual.mean(axis=0)
    for _ in range(_MINING_ROUNDS):
        scores = np.concatenate([tiles @ weight for tiles in negatives])
        hard = np.union1d(hard, np.argsort(-scores)[: _HARD_NEGATIVES // _MINING_ROUNDS])
        weight, bias = _logistic(positives, np.r_[usual, _rows(negatives, hard)])
    return Head(weight[None], bias)


def find_witnesses(
    bags: Sequence[np.ndarray],
    known: Sequence[np.ndarray],
    negatives: Sequence[np.ndarray],
    background: np.ndarray,
) -> np.ndarray:
    """A tile of each bag. `known` has the positive tiles of other images.

    An image's own pick is left out of what it is matched against, or a wrong pick would confirm
    itself. Of several starts, the end is kept that best tells the bags from the `negatives`.
    """
    if not bags:
        return np.zeros((0, len(background)), np.float32)
    fixed = sum(tiles.mean(axis=0) - background for tiles in known)
    ends = []
    for start in _starts(bags, negatives, background):
        picks = start - background
        for _ in range(_ROUNDS if len(bags) + len(known) > 1 else 0):
            others = picks.sum(axis=0) + fixed - picks
            best = (tiles[(tiles @ x).argmax()] for tiles, x in zip(bags, others, strict=True))
            picks = np.stack(list(best)) - background
        others = unit(picks.sum(axis=0) + fixed - picks)
        alarms = _best_matches(negatives, others[:_MOST_BAGS]) - others[:_MOST_BAGS] @ background
        ends.append((np.sum(picks * others) / len(picks) - alarms.mean(), picks))
    return max(ends, key=lambda end: end[0])[1] + background


def _starts(
    bags: Sequence[np.ndarray], negatives: Sequence[np.ndarray], background: np.ndarray
) -> Iterator[np.ndarray]:
    """Each bag's most unusual tile, its mean, and its best match for one telling tile."""
    orders = [np.argsort(-np.einsum("ij,ij->i", tiles, tiles)) for tiles in bags]
    yield np.stack([tiles[order[0]] for tiles, order in zip(bags, orders, strict=True)])
    yield np.stack([tiles.mean(axis=0) for tiles in bags])
    if len(some := bags[:_MOST_BAGS]) > 1:
        unusual = [
            x[order[: _EXEMPLARS // len(some)]] for x, order in zip(some, orders, strict=False)
        ]
        exemplars = unit(np.concatenate(unusual) - background)
        is_own = np.repeat(np.eye(len(some), dtype=bool), list(map(len, unusual)), axis=1)
        gains = _best_matches(some, exemplars).mean(axis=0, where=~is_own)
        best = exemplars[np.argmax(gains - _best_matches(negatives, exemplars).mean(axis=0))]
        yield np.stack([tiles[(tiles @ best).argmax()] for tiles in bags])


def _best_matches(bags: Sequence[np.ndarray], directions: np.ndarray) -> np.ndarray:
    """Bags × directions."""
    return np.stack([(tiles @ directions.T).max(axis=0) for tiles in bags])


def _rows(parts: Sequence[np.ndarray], places: np.ndarray) -> np.ndarray:
    """Rows of the parts' concatenation, which is too large to make."""
    starts, places = np.cumsum([0, *map(len, parts)]), np.sort(places)
    own = np.split(places, np.searchsorted(places, starts[1:-1]))
    return np.concatenate([x[at - start] for x, at, start in zip(parts, own, starts, strict=False)])


def _logistic(
    positives: Sequence[np.ndarray], negatives: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's positive tiles weigh alike, and all together a tenth of the negatives."""
    from sklearn.linear_model import LogisticRegression

    shares = np.concatenate([np.full(len(x), 1 / len(x) / len(positives)) for x in positives])
    weights = np.r_[shares * len(negatives) / 10, np.ones(len(negatives))]
    regression = LogisticRegression(C=_INVERSE_PENALTY, max_iter=100)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The ranking settles long before the loss.
        rows = np.concatenate([*positives, negatives])
        regression.fit(rows, np.arange(len(rows)) < len(shares), weights)
    return regression.coef_[0].astype(np.float32), regression.intercept_
