"""Predicting from an exported file."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest

import afield
from afield.inference.open import load

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    afield.export(trained, path)
    return path


def assert_same(found, expected, keys=("confidence", "probabilities", "novelty")):
    for one, other in zip(map(asdict, found), map(asdict, expected), strict=True):
        assert (one["path"], one["label"]) == (other["path"], other["label"])
        for key in keys:
            assert one[key] == pytest.approx(other[key], rel=1e-3, abs=1e-5)


def test_it_predicts_as_the_run_does(exported, trained, shapes):
    model, run = load(exported), load(trained)
    assert (model.classes, model.sources, model.adapted) == (run.classes, run.sources, False)
    assert model.temperature == run.temperature != 1
    deep = np.arange(20 * 31, dtype=np.uint16).reshape(20, 31) * 6
    images = [shapes / "grey", deep]
    assert_same(model.predict(images), run.predict(images))
    np.testing.assert_allclose(model.embed(images), run.embed(images), atol=1e-4)


def test_the_commands_import_no_torch(exported, trained, shapes, tmp_path):
    code = (
        "import atexit, os, sys; atexit.register(lambda: 'torch' in sys.modules and os._exit(9))\n"
        "from afield.cli.app import main; main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, "predict", exported, shapes / "red/box", "--novelty"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(",box,") == 10
    command[3:] = ["evaluate", exported, shapes, "--robustness", "--out", tmp_path, "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["accuracy"] == afield.evaluate(trained, shapes).accuracy


def test_a_file_of_the_first_format_still_predicts(shapes):
    """afield 0.1.0 exported it from the run that it is compared with."""
    model, run = load(HERE / "format-1.onnx"), load(HERE.parent / "release/4fbd2a4/adapted")
    found = model.predict(shapes / "grey")
    assert_same(found, run.predict(shapes / "grey"), keys=["probabilities"])
    assert model.adapted and found[0].novelty is None
    np.testing.assert_allclose(model.embed(shapes / "grey"), run.embed(shapes / "grey"), atol=1e-4)
    np.testing.assert_allclose(model.head.weight, run.head.weight)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": "99"}, "newer afield"),
        ({"format_version": "two"}, "is damaged"),
        ({"model": "{}"}, "is damaged"),
        ({"arrays": "AAAA"}, "is damaged"),
        ({"afield_version": None}, "not written by afield"),
    ],
)
def test_its_metadata_is_checked(changes, cause, cli, exported, shapes, tmp_path):
    model = onnx.load(exported)
    stored = {each.key: each.value for each in model.metadata_props} | changes
    onnx.helper.set_model_props(model, {key: text for key, text in stored.items() if text})
    onnx.save(model, tmp_path / "model.onnx")
    result = cli("predict", tmp_path / "model.onnx", shapes)
    assert result.code == 2 and cause in result.err


def test_wrong_uses_are_explained(cli, exported, shapes, tmp_path):
    (cut := tmp_path / "cut.onnx").write_bytes(exported.read_bytes()[:5000])
    assert "is damaged" in cli("predict", cut, shapes).err
    assert "Cannot read" in cli("predict", tmp_path / "none.onnx", shapes).err
    assert "on the CPU" in cli("predict", exported, shapes, "--device", "cuda").err
    assert "needs a run" in cli("explain", exported, shapes, "--out", tmp_path / "maps").err
