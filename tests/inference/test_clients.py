"""Exported files in OpenCV and onnxruntime-web, through the examples of docs/deploying.md."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image
from support import train_tiny

import afield
from afield.exporters.agreement import drawn_images
from afield.exporters.opencv import check_opencv
from afield.metrics.decision import DecisionRule

PAGE = (Path(__file__).parents[2] / "docs/deploying.md").read_text(encoding="utf-8")
# With gates, hard and soft; with a traced GELU; with masked attention.
TRACED = ["mobilenetv3_small_050", "test_efficientnet", "convnext_atto", "convtran:test_resnet"]


def example(title):
    section = PAGE.partition(f"### {title}\n")[2]
    return re.search(r"```(?:python|js)\n(.*?)```", section, re.DOTALL)[1]


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    afield.export(trained, folder / "model.onnx")
    afield.export(folder / "model.onnx", folder / "fixed.onnx", fixed_size=True)
    (folder / "photos").mkdir()
    return folder


def photograph(folder, size):
    """Write the examples' photo, and return afield's probabilities for it."""
    Image.fromarray(drawn_images(1, 16, 16)[0]).resize(size).save(folder / "photos/dog.png")
    (found,) = afield.predict(folder / "model.onnx", folder / "photos")
    return list(found.probabilities.values())


def in_opencv(path, images, names):
    network, rows = cv2.dnn.readNetFromONNX(str(path)), []
    for image in images:
        network.setInput(cv2.dnn.blobFromImage(image))
        rows.append([each.ravel().copy() for each in network.forward(names)])
    return [np.squeeze(each) for each in zip(*rows, strict=True)]


@pytest.mark.parametrize("title", ["Python", "OpenCV"])
@pytest.mark.parametrize(("size", "tolerance"), [((16, 16), 1e-4), ((200, 90), 0.05)])
def test_the_examples_agree_with_afield(title, size, tolerance, folder, monkeypatch):
    monkeypatch.chdir(folder)
    expected = photograph(folder, size)
    exec(example(title), found := {})
    np.testing.assert_allclose(found["probabilities"], expected, atol=tolerance)


@pytest.mark.slow
def test_the_browsers_example_agrees_with_afield(folder, browser):
    if not shutil.which("npm"):
        pytest.skip("needs npm on the PATH")
    subprocess.run(
        ["npm", "install", "--silent", "--prefix", folder, "onnxruntime-web"], check=True
    )
    expected = photograph(folder, (200, 90))
    imports = {"imports": {"onnxruntime-web": "./node_modules/onnxruntime-web/dist/ort.min.mjs"}}
    (folder / "index.html").write_text(
        f'<script type="importmap">{json.dumps(imports)}</script><script type="module">'
        f"{example('JavaScript')}\nwindow.found = [...probabilities.data];</script>"
    )
    page = browser.new_page()
    page.route("**", lambda route: route.fulfill(path=folder / route.request.url.split("/", 3)[3]))
    page.goto("http://localhost/index.html")
    found = page.wait_for_function("window.found", timeout=120_000).json_value()
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.parametrize("name", ["model.onnx", "fixed.onnx"])
def test_the_json_file_describes_the_model(name, folder, trained):
    about, model = json.loads((folder / f"{name}.json").read_text("ascii")), afield.load(trained)
    assert (about["format_version"], about["model_id"]) == (1, model.model_id)
    assert (about["classes"], about["rule"]) == (["bar", "box", "dot"], None)
    shapes = {"model.onnx": [None, None, None, 3], "fixed.onnx": [1, 3, 16, 16]}
    assert about["input"]["shape"] == shapes[name]
    plain = np.full((16, 16, 3), about["self_test"]["rgb"], np.uint8)
    right, swapped = (each.logits for each in model.outputs([plain, plain[..., ::-1]]))
    np.testing.assert_allclose(about["self_test"]["logits"], right, atol=1e-4)
    assert np.abs(right - swapped).max() > 0.01


def test_afield_uses_a_fixed_size_file_as_any_other(folder, trained, shapes):
    onnx.checker.check_model(folder / "fixed.onnx", full_check=True)
    model, run = afield.load(folder / "fixed.onnx"), afield.load(trained)
    np.testing.assert_allclose(model.embed(shapes / "grey"), run.embed(shapes / "grey"), atol=1e-4)
    assert model.model_id == run.model_id


@pytest.mark.parametrize(
    "rule", [DecisionRule({"box": 0.1}, 0.6), DecisionRule({"bar": 0.2, "box": 0.2, "dot": 0.9})]
)
def test_opencv_applies_a_rule_that_was_added_to_a_fixed_size_file(rule, folder, tmp_path):
    model, images = afield.load(folder / "fixed.onnx"), drawn_images(40, 16, 16)
    limit = float(np.mean([each.novelty for each in model.predict(images)]))
    model = model.derive(model.head, rule=replace(rule, max_novelty=limit))
    model.save(tmp_path / "ruled.onnx")
    labels, *flags = in_opencv(tmp_path / "ruled.onnx", images, ["label", "review", "unknown"])
    found = list(zip((model.classes[int(x)] for x in labels), *flags, strict=True))
    assert found == [(x.label, x.review, x.unknown) for x in model.predict(images)]
    assert len(set(found)) > 2

    afield.export(tmp_path / "ruled.onnx", tmp_path / "copy.onnx")
    stated = json.loads((tmp_path / "copy.onnx.json").read_text())["rule"]
    assert (stated["thresholds"], stated["max_novelty"]) == (rule.thresholds, limit)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", TRACED)
def test_opencv_runs_a_traced_backbone(backbone, shapes, tmp_path):
    settings = {"model.pretrained": False, "data.max_validation": 3, "convtran.mask": 3}
    options = {"backbone": backbone, "image_size": 96, "steps": 2, "set": settings}
    run = train_tiny(shapes / "red", tmp_path / "run", None, stylize="none", **options)
    afield.export(run, tmp_path / "model.onnx")
    afield.export(tmp_path / "model.onnx", tmp_path / "fixed.onnx", fixed_size=True)
    (found,) = in_opencv(tmp_path / "fixed.onnx", images := drawn_images(2, 96, 96), ["features"])
    expected = afield.load(run).embed(images)
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.slow
def test_opencv_runs_an_anomaly_detector(shapes, tmp_path):
    shutil.copytree(shapes / "red/box", tmp_path / "data/good")
    run = train_tiny(tmp_path / "data", tmp_path / "run", None, steps=0, image_size=128)
    afield.export(run, path := tmp_path / "fixed.onnx", fixed_size=True)
    (found,) = in_opencv(path, images := drawn_images(3, 128, 128), ["novelty"])
    np.testing.assert_allclose(found, [x.novelty for x in afield.predict(run, images)], rtol=1e-3)


def test_another_answer_or_a_failure_in_opencv_is_an_error(folder):
    model, content = afield.load(folder / "fixed.onnx"), (folder / "fixed.onnx").read_bytes()
    assert check_opencv(content, model) == cv2.__version__
    with pytest.raises(afield.AfieldError, match="computes this model's probabilities wrongly"):
        check_opencv(content, model.derive(temperature=50.0))
    with pytest.raises(afield.AfieldError, match="cannot run this model"):
        check_opencv((folder / "model.onnx").read_bytes(), model)


def test_wrong_calls_are_refused_and_nothing_is_lost(cli, folder, tmp_path):
    def refusal(*flags, output=tmp_path / "x.onnx"):
        result = cli("export", folder / "model.onnx", "--output", output, *flags)
        assert result.code == 2
        return result.err

    assert "needs a run" in refusal("--int8")
    assert "cannot be --fixed-size" in refusal("--int8", "--fixed-size")
    assert "is an input" in refusal("--overwrite", output=folder / "model.onnx")
    (own := tmp_path / "x.onnx.json").write_text("mine")
    assert "x.onnx.json exists" in refusal()
    assert list(tmp_path.iterdir()) == [own] and own.read_text() == "mine"
