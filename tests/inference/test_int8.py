"""Where an int8 file is checked, and when it is refused."""

import logging
import shutil
from math import comb

import pytest
from support import write_shapes

import afield
from afield.exporters import int8, int8_checks, traced
from afield.exporters.int8_checks import ClassAgreement, judge, judge_speed


@pytest.fixture
def export(cli, tmp_path, monkeypatch):
    """No timing decides these tests."""
    monkeypatch.setattr(int8_checks, "seconds_per_image", lambda *_: [0.01, 0.02])
    return lambda run, *flags: cli("export", run, "--output", tmp_path / "m.onnx", "--int8", *flags)


def places(result):
    found = {}
    for row in result.json["onnx"]["by_class"]:
        found[row["place"]] = found.get(row["place"], 0) + row["images"]
    return found


def test_a_run_is_checked_on_its_held_out_domain_too(export, trained):
    result = export(trained.path, "--json")
    assert places(result) == {"the sources": 60, "the held-out domain grey": 30}
    found = result.json["onnx"]
    assert (found["images"], found["speedup"], result.err) == (90, 2, "")
    assert 0 < found["difference"] < 0.1
    assert "the held-out domain grey" in export(trained.path).out


def test_a_lone_model_is_checked_on_what_is_given(export, trained, shapes, tmp_path):
    alone = shutil.copy(trained.path / "model.safetensors", tmp_path)
    given = export(alone, "--json", "--images", shapes / "grey")
    assert places(given) == {"the site": 20} and "too few to check" in given.err
    assert "on random patterns" in export(alone).err
    assert "None of --images" in export(alone, "--images", "nowhere").err


def test_a_site_and_an_adapted_run_are_checked_on_their_own_images(export, trained, tmp_path):
    images = write_shapes(tmp_path / "images", {"pink": (240, 150, 190)}, per_class=5)
    adapted = afield.adapt(trained, images, tmp_path / "adapted", progress=False)
    site = afield.Site.create(trained, images, tmp_path / "site", progress=False)
    for run in (adapted.path, site.path):
        assert places(export(run, "--json")) == {"the site": 10}
    shutil.rmtree(images)
    for run in (adapted.path, site.path):
        assert (result := export(run)).code == 2 and "cannot be found" in result.err


def test_a_file_that_changes_labels_is_not_written(export, trained, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "_DEVIATIONS", 0.02)
    result = export(trained.path)
    assert result.code == 2 and "It changes the label of" in result.err
    assert not list(tmp_path.iterdir())

    result = export(trained.path, "--force", "--json")
    assert "Warning: The int8 file fails a check. It changes" in result.err
    old, new = (afield.predict(x, shapes / "grey") for x in (trained, tmp_path / "m.onnx"))
    pairs = [(a.label, b.label) for a, b in zip(old, new, strict=True)]
    for row in result.json["onnx"]["by_class"][-3:]:
        name = row["label"]
        assert row["lost"] == sum(a == name != b for a, b in pairs)
        assert row["gained"] == sum(b == name != a for a, b in pairs)


def test_a_file_that_is_no_faster_is_not_written(export, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(int8_checks, "seconds_per_image", lambda *_: [0.0029, 0.003])
    monkeypatch.setattr(int8_checks, "_LEAST_BYTES", 0)
    result = export(trained.path)
    assert result.code == 2 and "no faster on this CPU: 2.9 ms an image, and 3.0" in result.err
    assert not list(tmp_path.iterdir())
    assert export(trained.path, "--force").code == 0 and (tmp_path / "m.onnx").is_file()
    assert not judge_speed(0.002, 0.003, 10**7)


@pytest.mark.parametrize("images", [3, 8, 40, 300])
def test_a_rare_class_is_judged_by_itself(images):
    common = ClassAgreement("the site", "intact", 5000, 0, 0)
    for lost in range(min(images, 30) + 1):
        terms = (comb(images, k) * 0.05**k * 0.95 ** (images - k) for k in range(lost, images + 1))
        faults = judge([common, ClassAgreement("the site", "crack", images, lost, 0)])
        assert bool(faults) == (sum(terms) < 0.05 / 2)
    assert f"{lost} of the {images} images of crack at the site" in faults[0]


def test_quantizing_leaves_no_handler_that_repeats_warnings(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with traced._hushed():
        logging.warning("As onnxruntime does.")
    assert not logging.root.handlers
