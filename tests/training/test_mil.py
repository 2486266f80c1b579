"""Multiple-instance learning on made-up features, where the deciding tiles are known."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from afield.data.images.tiles import Tiling
from afield.data.regions import Region
from afield.heads import Head
from afield.inference.pooling import TilePooling
from afield.runs.tile_marks import marks_of
from afield.training.mil import Bags, fit_tiled_head

WIDTH = 24


def bags_with(present, strength=6.0, seed=0):
    """Images of 30 to 60 tiles. Class c adds to feature c of tile c, where it is `present`."""
    rng, features = np.random.default_rng(seed), []
    for row in present:
        tiles = rng.normal(size=(rng.integers(30, 61), WIDTH))
        tiles[:, -4:] *= 10  # What varies most says nothing.
        tiles[np.flatnonzero(row), np.flatnonzero(row)] += strength
        features.append(tiles.astype(np.float32))
    return features


def fitted(features, labels, classes, marks=None, **options):
    bags = Bags(features, labels, np.arange(len(labels)), marks or [None] * len(labels))
    return fit_tiled_head(bags, classes, Tiling(8), **options)


def logits_of(found, features):
    return found.head(np.stack([found.pooling(each) for each in features]))


@pytest.mark.parametrize("separately", [False, True])
@pytest.mark.parametrize("top", [0, 1, 3, 50])
def test_pooling_is_the_mean_of_the_best_tiles(top, separately):
    rng = np.random.default_rng(0)
    tiles, scorer = rng.normal(size=(9, 4)), Head(rng.normal(size=(2, 4)), rng.normal(size=2))
    scores = [lambda x: scorer(x)[0], lambda x: scorer(x)[1]]
    scores = scores if separately else [lambda x: max(scorer(x))]
    best = [x for score in scores for x in sorted(tiles, key=score, reverse=True)[: top or 9]]
    pooling = TilePooling(Tiling(8), top, scorer, separately)
    np.testing.assert_allclose(pooling(tiles), np.mean(best, axis=0))


@pytest.mark.parametrize("good", [0, 2])
def test_it_finds_the_background_class_and_the_deciding_tiles(good):
    labels = np.arange(60) % 3
    present = np.eye(3)[labels] * (np.arange(3) != good)
    found = fitted(bags_with(present), labels, "abc")
    new = bags_with(present, seed=1)
    assert (found.pooling.top, found.pooling.background) == (1, ("abc"[good],))
    assert (logits_of(found, new).argmax(axis=1) == labels).mean() > 0.9
    picks = np.array([found.pooling.chosen(each)[0] for each in new])
    assert (picks == labels)[labels != good].mean() > 0.9


def test_a_class_that_is_spread_over_the_image_gets_the_mean():
    labels = np.arange(60) % 2
    features = bags_with(np.zeros((60, 2)))
    for tiles, label in zip(features, labels, strict=True):
        tiles[:, 0] += 0.7 * label
    assert fitted(features, labels, "ab").pooling.top == 0


def test_each_of_several_labels_picks_its_own_tile():
    labels = np.random.default_rng(0).integers(0, 2, (80, 3)).astype(np.int8)
    labels[:, 2] = 0
    known = np.where(np.arange(80)[:, None] % 7 == np.arange(3), -1, labels)
    found = fitted(bags_with(labels, 7), known, "abc")
    logits = logits_of(found, bags_with(labels, 7, seed=1))
    assert min(roc_auc_score(labels[:, c], logits[:, c]) for c in (0, 1)) > 0.95
    assert logits[:, 2].max() < 0


def test_cross_validation_is_at_chance_where_the_labels_mean_nothing():
    labels = np.arange(120) % 2
    found = fitted(bags_with(np.zeros((120, 2))), labels, "ab")
    assert roc_auc_score(labels, found.logits[:, 1]) < 0.67


def test_marks_overrule_a_louder_tile_that_only_goes_with_the_class():
    labels = np.arange(60) % 2
    features = bags_with(np.c_[2 * labels, labels], 5)
    for tiles, label in zip(features, labels, strict=True):
        tiles[0, 0] += 10 * label
    marks = [np.outer(np.arange(len(x)) == 1, [0, 1]) for x in features]
    marks = [each if label else None for each, label in zip(marks, labels, strict=True)]
    for given, tile in ((None, 0), (marks, 1)):
        pooling = fitted(features, labels, "ab", given, top=1).pooling
        assert np.mean([pooling.chosen(x)[0] == tile for x in features[1::2]]) > 0.9


def test_marks_rule_out_a_shortcut_that_covers_the_unmarked_class():
    labels = np.arange(60) % 2
    features = bags_with(np.c_[0 * labels, labels], 3)
    for tiles in features[::2]:
        tiles[:, 2] += 0.7
    marks = [np.outer(np.arange(len(x)) == 1, [0, 1]) for x in features]
    marks = [each if label else None for each, label in zip(marks, labels, strict=True)]
    assert fitted(features, labels, "ab").pooling.top == 0
    pooling = fitted(features, labels, "ab", marks).pooling
    assert (pooling.top > 0, pooling.background) == (True, ("a",))


def test_a_region_marks_the_tiles_that_hold_most_of_it():
    covered = np.array([[0.5, 0], [0.4, 0], [0.1, 0], [0, 1]])
    regions = [Region(None, (0, 0, 1, 1), None), Region("Dent", (0, 0, 1, 1), None)]
    classes = "crack", "dent"
    assert marks_of(regions, covered, classes, [0]).T.tolist() == [[1, 1, -1, 0], [0, 0, 0, 1]]
    assert marks_of(regions, covered, classes, [0, 1]).T.tolist() == [
        [-1] * 3 + [0],
        [-1] * 3 + [1],
    ]
