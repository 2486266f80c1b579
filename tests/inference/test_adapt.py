import shutil

import numpy as np
import pytest
from support import TINY, TINY_FLAGS, model_bytes, train_tiny, weights_of

import afield
from afield.adaptation.class_prior import estimate_shift
from afield.adaptation.head import Source, out_of_fold_logits
from afield.adaptation.ridge import Head
from afield.adaptation.sampling import pick_to_label
from afield.inference.metadata import ModelMetadata
from afield.inference.novelty import FeatureStatistics
from afield.inference.shift_test import compare_batch

CLASSES = list("abcde")


class World:
    """Gaussian classes, and the best linear head for them."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.means = self.rng.normal(0, 0.6, (5, 48))
        self.bias = -np.square(self.means).sum(axis=1) / 2
        self.reference = FeatureStatistics.fit(*self.draw(1000), classes=5)
        self.sources, card = (
            self.reference.features,
            ModelMetadata(tuple(CLASSES), ("one",), "auto"),
        )
        self.source = Source(Head(self.means, self.bias), card, self.reference)

    def draw(self, count, mix=(1, 1, 1, 1, 1), shift=0):
        labels = self.rng.choice(5, count, p=np.array(mix) / sum(mix))
        return self.means[labels] + self.rng.normal(size=(count, 48)) + shift, labels

    def estimate(self, count, **domain):
        features, _ = self.draw(count, **domain)
        return estimate_shift(features, self.sources, self.means, self.bias, CLASSES)

    def accuracy(self, subtracted=0, **domain):
        features, labels = self.draw(4000, **domain)
        return np.mean((features @ self.means.T + self.bias - subtracted).argmax(axis=1) == labels)

    def recalls(self, head, **domain):
        features, labels = self.draw(4000, **domain)
        return np.bincount(labels, head(features).argmax(axis=1) == labels) / np.bincount(labels)

    def collapsing_shift(self):
        return 2 * (self.means[0] - self.means.mean(axis=0)) + self.rng.normal(size=48)


@pytest.mark.parametrize("size", [2, 5, 30, 500])
def test_fresh_source_batches_rarely_raise_an_alarm_whatever_their_mix(size):
    world = World()
    for mix in ((1, 1, 1, 1, 1), (0, 1, 0, 0, 0)):
        tests = [compare_batch(world.draw(size, mix)[0], world.reference, 1) for _ in range(60)]
        assert np.mean([test.verdict == "shifted" for test in tests]) <= 0.05


def test_a_shift_is_caught_where_no_single_image_is_novel():
    world = World()
    features, labels = world.draw(30)
    tight = world.means[labels] + 0.6 * (features - world.means[labels] + world.rng.normal(size=48))
    test = compare_batch(tight, world.reference, 1)
    assert test.verdict == "shifted" and test.novel <= 0.05


def test_a_collapsed_model_is_rescued_without_labels_and_the_assumption_is_named():
    world = World()
    shift = world.collapsing_shift()
    found = world.source.adapt(world.draw(200, shift=shift)[0])
    assert world.recalls(world.source.head, shift=shift).mean() < 0.4
    assert world.recalls(found.head, shift=shift).mean() > 0.93
    assert found.basis == "assumed" and "cannot be told apart" in found.warnings[0]


def test_a_skewed_site_is_not_evened_out_unless_that_is_stated():
    world, mix = World(), np.array([16, 1, 1, 1, 1]) / 20
    shift = 0.7 * world.rng.normal(size=48)
    features = world.draw(300, mix, shift)[0]
    unstated, stated, even = (world.source.adapt(features, m) for m in (None, mix, np.full(5, 0.2)))
    assert unstated.basis == "estimated" and "label a few" in unstated.warnings[0]
    accuracies = [world.recalls(each.head, shift=shift) @ mix for each in (unstated, stated, even)]
    assert min(accuracies[:2]) > 0.9 and accuracies[2] < 0.7


@pytest.mark.parametrize("labelled", [[0, 1, 2, 3, 4], [0, 1, 2], [3]])
def test_one_label_a_class_is_enough_and_classes_without_any_are_kept(labelled):
    world = World()
    shift = world.collapsing_shift()
    features, labels = world.draw(150, shift=shift)
    rows = [np.flatnonzero(labels == label)[0] for label in labelled]
    head = world.source.refit(features[rows], labels[rows], np.delete(features, rows, 0))
    assert world.recalls(head, shift=shift).min() > 0.8


def test_cross_validation_finds_nothing_in_random_labels():
    world = World()
    features, labels = world.draw(60)[0], world.rng.integers(0, 5, 60)
    logits = out_of_fold_logits(
        world.source, features, labels, np.arange(60) % 5, features[:0], None
    )
    fitted = world.source.refit(features, labels, features[:0])(features)
    assert np.mean(logits.argmax(1) == labels) < 0.35 and np.mean(fitted.argmax(1) == labels) > 0.6


def test_the_first_picks_cover_every_cluster_even_under_a_collapse():
    world = World()
    features, labels = world.draw(200, (6, 1, 1, 1, 1), world.collapsing_shift())
    picked = pick_to_label(features, world.source.head(features), 8)
    assert len(set(picked)) == 8 and set(labels[picked]) == set(range(5))
    assert sorted(pick_to_label(np.ones((3, 4)), np.ones((3, 2)), 9)) == [0, 1, 2]


@pytest.mark.parametrize("mix", [(1, 1, 1, 1, 1), (1, 10, 1, 1, 1)])
def test_a_shift_is_removed_whatever_the_mix(mix):
    world = World()
    domain = {"mix": mix, "shift": 0.8 * world.means[0] + world.rng.normal(size=48)}
    found = world.estimate(100, **domain)
    assert world.accuracy(**domain) < 0.85 and world.accuracy(found.logits, **domain) > 0.93
    np.testing.assert_allclose(found.class_mix, np.array(mix) / sum(mix), atol=0.15)


def test_a_common_class_is_not_taken_for_a_shift():
    world, mix = World(), (10, 1, 1, 1, 1)
    matched_means = world.means @ (world.draw(50, mix)[0].mean(axis=0) - world.means.mean(axis=0))
    plain = world.accuracy(mix=mix)
    assert world.accuracy(matched_means, mix=mix) < plain - 0.1
    assert world.accuracy(world.estimate(50, mix=mix).logits, mix=mix) > plain - 0.015


def test_few_or_one_sided_images_bring_a_warning():
    world = World()
    assert world.estimate(50).warnings == []
    assert "too few" in world.estimate(8).warnings[0]
    assert "look like 'c'" in world.estimate(50, mix=(0, 0, 1, 0, 0)).warnings[0]


def test_only_the_bias_changes_and_no_name_is_read(cli, trained, shapes, tmp_path):
    before = {path: path.read_bytes() for path in trained.path.iterdir()}
    (flat := tmp_path / "box").mkdir()
    for number, path in enumerate(sorted((shapes / "grey").rglob("*.png"))):
        shutil.copy(path, flat / f"{number:02}.png")
    adapted = afield.adapt(trained, shapes / "grey", tmp_path / "one", progress=False)
    summary = cli("adapt", trained.path, flat, "--out", tmp_path / "two", "--json").json

    assert {path: path.read_bytes() for path in trained.path.iterdir()} == before
    assert (tmp_path / "two/model.safetensors").read_bytes() == model_bytes(adapted)
    old, new = weights_of(trained), weights_of(adapted)
    assert [key for key in old if not old[key].equal(new[key])] == ["head.bias"]
    assert summary["adapted"]["images"] == 30 and summary["holdout_accuracy"] == {}
    assert cli("evaluate", adapted.path, shapes, "--json").json["adapted"] is True
    assert cli("explain", adapted.path, flat / "00.png", "--out", tmp_path / "maps").code == 0

    twice = afield.adapt(adapted, shapes / "grey", tmp_path / "twice", progress=False)
    assert weights_of(twice)["head.bias"].allclose(new["head.bias"], atol=1e-5)


def test_no_run_is_replaced_unasked(cli, trained, shapes, tmp_path):
    other = shutil.copytree(trained.path, tmp_path / "other")
    arguments = "adapt", trained.path, shapes / "grey", "--out"
    assert "is the run itself" in cli(*arguments, trained.path, "--overwrite").err
    assert "holds a run" in cli(*arguments, other).err
    assert (other / "model.safetensors").read_bytes() == model_bytes(trained)
    assert cli(*arguments, other, "--overwrite").code == 0
    assert "adapted model" in cli("train", shapes, "--out", other, *TINY_FLAGS).err


def test_a_method_that_reads_the_batch_is_refused(shapes, tmp_path):
    run = train_tiny(shapes, tmp_path / "run", method="mtl", steps=0)
    with pytest.raises(afield.AfieldError, match="adapts to each batch"):
        afield.adapt(run, shapes / "grey", tmp_path / "new")


def test_crossval_adapts_on_other_images_in_a_column_of_its_own(cli, shapes, tmp_path, monkeypatch):
    seen, adapt = [], Source.adapt

    def spy(source, features):
        seen.append({row.tobytes() for row in features})
        return adapt(source, features)

    monkeypatch.setattr(Source, "adapt", spy)
    plain = afield.crossval(shapes, tmp_path, holdout="grey", final=False, progress=False, **TINY)
    arguments = "crossval", shapes, "--out", tmp_path, "--holdout=grey", "--no-final", *TINY_FLAGS
    both = cli(*arguments, "--adapt", "--json").json
    assert plain.adapted_accuracy is None and list(both["adapted_accuracy"]) == ["grey"]
    assert both["holdout_accuracy"] == plain.holdout_accuracy
    assert list(map(len, seen)) == [15, 15] and not seen[0] & seen[1]
    assert "<th>adapted</th>" in (tmp_path / "report.html").read_text()
