import shutil

import numpy as np
import pytest
from support import TINY, TINY_FLAGS, model_bytes, train_tiny, weights_of

import afield
from afield.inference.novelty import Gaussians
from afield.inference.shift import estimate_shift

CLASSES = list("abcde")


class World:
    """Gaussian classes, and the best linear head for them."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.means = self.rng.normal(0, 0.6, (5, 48))
        self.bias = -np.square(self.means).sum(axis=1) / 2
        self.sources = Gaussians.fit(*self.draw(1000), classes=5, rank=16)

    def draw(self, count, mix=(1, 1, 1, 1, 1), shift=0):
        labels = self.rng.choice(5, count, p=np.array(mix) / sum(mix))
        return self.means[labels] + self.rng.normal(size=(count, 48)) + shift, labels

    def estimate(self, count, **domain):
        features, _ = self.draw(count, **domain)
        return estimate_shift(features, self.sources, self.means, self.bias, CLASSES)

    def accuracy(self, subtracted=0, **domain):
        features, labels = self.draw(4000, **domain)
        return np.mean((features @ self.means.T + self.bias - subtracted).argmax(axis=1) == labels)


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
    from afield.studies.crossval import adapted

    seen, shift_of = [], adapted.shift_of

    def spy(model, features):
        seen.append({row.tobytes() for row in features})
        return shift_of(model, features)

    monkeypatch.setattr(adapted, "shift_of", spy)
    plain = afield.crossval(shapes, tmp_path, holdout="grey", final=False, progress=False, **TINY)
    arguments = "crossval", shapes, "--out", tmp_path, "--holdout=grey", "--no-final", *TINY_FLAGS
    both = cli(*arguments, "--adapt", "--json").json
    assert plain.adapted_accuracy is None and list(both["adapted_accuracy"]) == ["grey"]
    assert both["holdout_accuracy"] == plain.holdout_accuracy
    assert list(map(len, seen)) == [15, 15] and not seen[0] & seen[1]
    assert "<th>adapted</th>" in (tmp_path / "report.html").read_text()
