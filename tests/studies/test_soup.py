"""Averaging runs."""

import json
import shutil

import pytest
import torch
from studies.plans import write_plan
from support import train_tiny, weights_of
from torch.testing import assert_close

import afield
from afield.studies import soup as soups
from afield.studies.soup import soup
from afield.training.selection import Validation


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ingredients")
    return [
        train_tiny(shapes, folder / name, method=name, set={"optim.fresh_lr": rate})
        for name, rate in (("erm", 1e-3), ("coral", 3e-3), ("mixup", 1e-2))
    ]


def test_a_uniform_soup_is_the_mean_and_is_scored_like_a_run(runs, shapes, tmp_path):
    mixed, parts = soup(runs, tmp_path / "soup"), list(map(weights_of, runs))
    assert_close(weights_of(mixed), {k: sum(each[k] for each in parts) / 3 for k in parts[0]})
    assert afield.evaluate(mixed, shapes, domain="grey").accuracy == mixed.holdout_accuracy
    assert {"method.name", "optim.fresh_lr"} <= set(mixed.summary["soup"]["varied"])
    shutil.copytree(runs[0], tmp_path / "erm")
    rows = {cell.row for cell in afield.report(tmp_path).cells}
    assert rows == {"erm, atfs", "atfs, soup=uniform"}
    with pytest.raises(afield.AfieldError, match="holds a run"):
        soup(runs, tmp_path / "soup")
    with pytest.raises(afield.AfieldError, match="it is a soup"):
        train_tiny(shapes, tmp_path / "soup", set={"optim.fresh_lr": 1e-3})
    with pytest.raises(afield.AfieldError, match="was made from another run"):
        soup([runs[0], mixed], tmp_path / "again")


def test_a_run_averaged_with_itself_is_unchanged(trained, tmp_path):
    mixed = soup([trained] * 3, tmp_path)
    assert_close(weights_of(mixed), weights_of(trained), rtol=0, atol=0)
    assert mixed.holdout_accuracy == trained.holdout_accuracy
    assert mixed.validation_accuracy == trained.validation_accuracy


def test_a_greedy_soup_leaves_out_what_lowers_validation(runs, tmp_path, monkeypatch):
    scores = iter([0.8, 0.7, 0.8])
    monkeypatch.setattr(
        soups, "validate", lambda *_, **__: Validation({"red": next(scores)}, {"red": 1})
    )
    mixed = soup(runs, tmp_path, greedy=True)
    listed = mixed.summary["soup"]["runs"]
    accuracies = [each["validation_accuracy"] for each in listed]
    assert accuracies == sorted(accuracies, reverse=True)
    assert [each["kept"] for each in listed] == [True, False, True]
    first, _, third = (weights_of(each["path"])["head.weight"] for each in listed)
    assert_close(weights_of(mixed)["head.weight"], torch.lerp(first, third, 0.5))


def test_a_sweeps_runs_are_chosen_by_seed(shapes, tmp_path):
    more = "[search]\noptim.weight_decay = [0, 0.1]"
    plan = write_plan(tmp_path, shapes, 'holdout = "grey"\nseeds = 2', more)
    afield.sweep(plan, tmp_path / "sweep", progress=False)
    with pytest.raises(afield.AfieldError, match=r"started differently: .* in train\.seed"):
        soup(tmp_path / "sweep", tmp_path / "soup")
    with pytest.raises(afield.AfieldError, match="and has 0"):
        soup(tmp_path / "sweep", tmp_path / "soup", holdout="red")
    mixed = soup(tmp_path / "sweep", tmp_path / "soup", greedy=True, holdout="grey", seed=1)
    listed = mixed.summary["soup"]["runs"]
    assert len(listed) == 2 and mixed.validation_accuracy >= listed[0]["validation_accuracy"]


def test_what_cannot_be_averaged_is_refused_and_nothing_is_written(runs, shapes, tmp_path):
    def refused(others, cause, out=tmp_path / "soup", **options):
        with pytest.raises(afield.AfieldError, match=cause):
            soup([runs[0], *others], out, **options)
        assert not (tmp_path / "soup").exists()

    refused([], "two finished runs or more")
    refused([tmp_path], "no finished run")
    refused([train_tiny(shapes, tmp_path / "mtl", method="mtl", steps=1)], "have other layers")
    refused(runs[1:], "is an input of this command", out=runs[1].path, overwrite=True)

    other = shutil.copytree(runs[1], tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    config["data"]["holdout"] = ["red"]
    (other / "config.json").write_text(json.dumps(config))
    refused([other], "differ in the held-out domains")
    (other / "model.safetensors").unlink()
    refused([other], "was not kept")

    changed = shutil.copytree(shapes, tmp_path / "changed")
    (changed / "red/bar/0.png").unlink()
    refused(runs[1:], "The data has changed", data=changed)
