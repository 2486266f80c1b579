"""A run that is no better than guessing says so, and suggests no next step."""

import json

import numpy as np
import pytest
from data.making import grid, make_tree
from support import TINY_FLAGS

from afield.views.warnings import at_chance


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    return make_tree(tmp_path_factory.mktemp("noise"), grid(["site"], ["a", "b"], 30))


def scores(recalls, images):
    fields = {
        "accuracy": max(recalls),
        "balanced_accuracy": np.mean(recalls),
        "class_accuracy": dict(enumerate(recalls)),
        "images": images,
    }
    return {name: {"site": value} for name, value in fields.items()}


@pytest.mark.parametrize(
    ("recalls", "images", "expected"),
    [
        ([0.25, 0.5], 8, True),
        ([1, 0.02], 1000, True),
        ([0.6, 0.6], 40, True),
        ([0.6, 0.6], 400, False),
        ([0.4] * 10, 40, False),
        ([1, 1], 2, False),
        ([0.5], 40, False),
    ],
)
def test_chance_depends_on_the_classes_and_the_number_of_images(recalls, images, expected):
    assert bool(at_chance(scores(recalls, images))) == expected


def test_train_at_chance_says_so_everywhere(cli, noise, tmp_path):
    result = cli("train", noise, "--out", tmp_path, *TINY_FLAGS, "--steps=0")
    assert "better than chance on source validation" in result.out and "Next" not in result.out
    assert "at chance" in result.err and "at chance" in (tmp_path / "report.html").read_text()
    assert (result.out + result.err).count("better than always guessing:") == 1
    assert json.loads((tmp_path / "summary.json").read_text())["at_chance"] == ["source validation"]


def test_a_good_run_is_not_at_chance(trained):
    assert trained.summary["at_chance"] == []


def test_kfold_at_chance_suggests_nothing(cli, noise, tmp_path):
    options = "--kfold=2", "--no-final", "--no-robustness", *TINY_FLAGS, "--steps=0"
    result = cli("crossval", noise, "--out", tmp_path, *options)
    assert "at chance" in result.out and "Next" not in result.out
    assert "afield assess" not in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "crossval.json").read_text())["at_chance"] == ["all folds"]
