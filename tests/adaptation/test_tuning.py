import shutil

import numpy as np
import pytest
from PIL import Image
from support import SHAPES, weights_of

import afield


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    """The class is a faint tint, which the model has learnt to ignore."""
    root, rng = tmp_path_factory.mktemp("site") / "tints", np.random.default_rng(0)
    for label, name in enumerate(SHAPES):
        (root / name).mkdir(parents=True)
        for number in range(80):
            grey = rng.integers(0, 200, (4, 4, 1)).repeat(4, 0).repeat(4, 1)
            pixels = (grey + 4 * np.eye(3)[label]).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


def backbone_moved(old, new):
    old, new = weights_of(old), weights_of(new)
    return any(not old[key].equal(new[key]) for key in old if key.startswith("backbone."))


def test_tuning_is_kept_where_it_beats_the_head_alone(trained, tints, tmp_path):
    run = afield.adapt(trained, tints, tmp_path, labels=tints, tune=True, progress=False)
    about = run.summary["adapted"]
    assert about["tuned"] and about["tuning"]["gain"] > 0 and backbone_moved(trained, run)
    assert about["cross_validation"]["images"] == 60


def test_tuning_that_gains_nothing_is_dropped(trained, shapes, tmp_path):
    red = shapes / "red"
    run = afield.adapt(trained, red, tmp_path, labels=red, tune=True, progress=False)
    assert run.summary["adapted"]["tuning"]["gain"] <= 0 and not backbone_moved(trained, run)


@pytest.mark.parametrize(
    ("counts", "tried"), [((19, 19, 19), False), ((20, 20, 20), True), ((40, 40, 12), False)]
)
def test_tuning_needs_twenty_labels_a_class_and_no_rare_one(
    trained, tints, tmp_path, counts, tried
):
    for name, count in zip(SHAPES, counts, strict=True):
        (tmp_path / "site" / name).mkdir(parents=True)
        for number in range(count):
            shutil.copy(tints / name / f"{number}.png", tmp_path / "site" / name)
    labels = tmp_path / "site"
    run = afield.adapt(trained, tints, tmp_path / "run", labels=labels, progress=False)
    assert (run.summary["adapted"]["tuning"] is not None) == tried
