"""What a run chooses from its sources."""

import html
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from support import interrupted_at, model_bytes, train_tiny


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """Two domains of enlarged digits, which are smooth and have a left and a right."""
    root, data = tmp_path_factory.mktemp("digits"), load_digits()
    for number in np.flatnonzero(np.isin(data.target, (2, 3, 7)))[:150]:
        folder = root / ("grey" if number % 5 == 0 else "source") / str(data.target[number])
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((15 * data.images[number]).astype(np.uint8))
        image.resize((32, 32), Image.Resampling.BICUBIC).save(folder / f"{number}.png")
    return root


@pytest.fixture
def tune(trained, digits):
    def tune(out, probe, data=digits, **more):
        settings = {"auto.probe": probe, "auto.steps": 6, "auto.detail": 0.02, "head.views": 9}
        flags = {"weights": trained.path, "image_size": 32, "steps": 2}
        return train_tiny(data, out, **flags | more, set=settings)

    return tune


def chosen(run):
    return {k: v for choice in run.summary["choices"] for k, v in choice["settings"].items()}


def test_data_that_the_probe_masters_is_tuned_gently(tune, tmp_path):
    run = tune(tmp_path, probe=0.01)
    assert chosen(run) == {"augment.flip": 0}
    assert (run.summary["steps"], run.summary["image_size"]) == (2, 32)


def test_other_data_is_tuned_harder_and_the_report_says_why(tune, tmp_path):
    run = tune(tmp_path, probe=1)
    assert chosen(run) == {
        "augment.flip": 0,
        "model.image_size": 16,
        "optim.lr": 4e-5,
        "train.steps": 6,
        "augment.camera": True,
    }
    assert (run.summary["steps"], run.summary["image_size"]) == (6, 16)
    page = html.unescape((tmp_path / "report.html").read_text())
    assert all(choice["reason"] in page for choice in run.summary["choices"])


def test_the_time_that_a_quartered_input_saves_goes_into_more_steps(tune, tmp_path):
    run = tune(tmp_path, probe=1, image_size=96)
    assert (run.summary["steps"], run.summary["image_size"]) == (3 * 6, 24)


def test_a_resumed_run_does_not_choose_again(tune, tmp_path, monkeypatch):
    whole = tune(tmp_path / "whole", probe=1)
    with interrupted_at(3):
        tune(tmp_path / "broken", probe=1)
    monkeypatch.delattr("afield.runs.choose._choices")
    resumed = tune(tmp_path / "broken", probe=1)
    assert resumed.summary["choices"] == whole.summary["choices"]
    assert model_bytes(resumed) == model_bytes(whole)


def test_the_held_out_images_have_no_say(tune, digits, tmp_path):
    other, rng = shutil.copytree(digits, tmp_path / "data"), np.random.default_rng(0)
    for file in other.glob("grey/*/*.png"):
        Image.fromarray(rng.integers(0, 256, (32, 32), np.uint8)).save(file)
    one, two = tune(tmp_path / "one", probe=1), tune(tmp_path / "two", probe=1, data=other)
    assert one.summary["choices"] == two.summary["choices"]
    assert model_bytes(one) == model_bytes(two)
