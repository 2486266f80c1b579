"""A default never removes what tells the classes apart."""

import html
import shutil

import numpy as np
from PIL import Image
from support import interrupted_at, model_bytes, train_tiny

import afield


def write_classes(root, draw, per_class=40):
    rng = np.random.default_rng(0)
    for domain, count in (("source", per_class), ("grey", 10)):
        for label in (0, 1):
            (folder := root / domain / str(label)).mkdir(parents=True)
            for number in range(count):
                pixels = draw(np.full((16, 16, 3), 60.0), label) + rng.normal(0, 8, (16, 16, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    return root


def tint(pixels, label):
    return pixels + np.array([60, 60 + 5 * label, 60 - 5 * label])


def side(pixels, label):
    pixels[:, 3 * label :: 4] = 200  # Mirrored, it is the other class.
    return pixels


def blank_or_striped(pixels, label):
    pixels[np.arange(16) % 8 < 4 * label] = 255
    return pixels


def chosen(run):
    return {k: v for choice in run.summary["choices"] for k, v in choice["settings"].items()}


def test_colour_changes_are_left_out_where_a_faint_tint_is_the_class(tmp_path):
    run = train_tiny(write_classes(tmp_path / "data", tint), tmp_path / "run", steps=0)
    assert {"augment.hue": 0, "augment.jitter": 0}.items() <= chosen(run).items()
    assert run.holdout_accuracy["grey"] == 1
    page = html.unescape((run.path / "report.html").read_text())
    assert run.summary["choices"][0]["reason"] in page


def test_a_flip_that_swaps_the_classes_is_left_out_and_nothing_else(tmp_path):
    data = write_classes(tmp_path / "data", side)
    flips = {"augment.flip": 0.5, "augment.camera": 0, "augment.min_area": 1}
    run = train_tiny(data, tmp_path / "run", steps=0, set=flips)
    assert chosen(run) == {"augment.flip": 0, "augment.turn": False}
    assert not chosen(train_tiny(data, tmp_path / "b", steps=0, set=flips | {"augment.check": 0}))


def test_nothing_is_left_out_where_the_class_survives(tmp_path):
    data = write_classes(tmp_path / "data", blank_or_striped)
    assert not chosen(train_tiny(data, tmp_path / "run", steps=0))


def test_the_held_out_images_have_no_say_and_a_resumed_run_keeps_its_choice(tmp_path, monkeypatch):
    data = write_classes(tmp_path / "data", tint)
    whole = train_tiny(data, tmp_path / "whole")
    other, rng = shutil.copytree(data, tmp_path / "other"), np.random.default_rng(0)
    for file in other.glob("grey/*/*.png"):
        Image.fromarray(rng.integers(0, 256, (16, 16), np.uint8)).save(file)
    with interrupted_at(2):
        train_tiny(other, tmp_path / "broken")
    monkeypatch.delattr("afield.runs.choose.harmful_changes")
    resumed = train_tiny(other, tmp_path / "broken")
    assert chosen(resumed) == chosen(whole) != {}
    assert model_bytes(resumed) == model_bytes(whole)


def test_arrows_that_point_left_or_right_are_learnt(shared, tmp_path):
    options = {"backbone": "vit_micro", "image_size": 16, "steps": 150, "progress": False}
    run = afield.train(shared / "data/as-found/orientation", "test", tmp_path, **options)
    assert run.holdout_accuracy["test"] >= 0.95
