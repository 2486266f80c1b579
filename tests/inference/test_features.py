"""The table of features, and models that are derived from another."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors
import torch
from PIL import Image
from support import TINY_CNN, train_tiny

import afield
from afield.heads import Head
from afield.inference.features import extract_features
from afield.inference.image_set import ImageSet
from afield.inference.open import open_model
from afield.metrics.decision import DecisionRule

RELEASES = Path(__file__).parent.parent / "release"
KINDS = ["run", "float32", "int8"]


@pytest.fixture(scope="module")
def files(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    for kind in KINDS[1:]:
        afield.export(trained, folder / f"{kind}.onnx", int8=kind == "int8")
    return {"run": trained.path} | {kind: folder / f"{kind}.onnx" for kind in KINDS[1:]}


def probabilities(model, images):
    return np.array([list(each.probabilities.values()) for each in model.predict(images)])


@pytest.mark.parametrize("kind", KINDS)
def test_the_table_agrees_with_predict_and_with_the_head(kind, files, shapes):
    model = afield.load(files[kind])
    table = extract_features(model, ImageSet.labelled(model, shapes, domain=["red", "grey"]))
    assert list(table.by_domain()) == ["grey", "red"]
    assert [model.classes[x] for x in table.labels] == [x.split("/")[-2] for x in table.names]
    found = table.target.probabilities(table.logits)
    np.testing.assert_allclose(found, probabilities(model, table.names), atol=1e-4)
    np.testing.assert_allclose(model.head(table.features), table.logits, atol=1e-3)


def test_unlabelled_images_keep_their_order_and_skip_the_unreadable(trained, shapes, tmp_path):
    (broken := tmp_path / "broken.png").write_bytes(b"no image")
    images = [
        shapes / "red/dot/1.png",
        broken,
        Image.new("RGB", (31, 20)),
        shapes / "red/bar/0.png",
    ]
    model = afield.load(trained)
    table = extract_features(model, images, extras={"size": lambda image, source: image.size})
    assert (table.ids.tolist(), table.unreadable, table.labels) == ([0, 2, 3], (1,), None)
    assert table.take(np.array([1])).extras["size"].tolist() == [[31, 20]]
    del images[1]
    np.testing.assert_allclose(table.features, model.embed(images), atol=1e-5)
    with pytest.raises(afield.AfieldError, match="No image of"):
        extract_features(model, [broken])


def test_the_readers_warnings_are_kept(trained, shapes, caplog):
    images = ImageSet.labelled(afield.load(trained), shapes, set={"data.drop": ["bxo"]})
    assert "bxo" in images.warnings[0] and "bxo" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_a_derived_model_is_saved_whole(kind, files, shapes, tmp_path):
    images = shapes / "grey"
    plain, model = afield.load(files[kind]), open_model(files[kind], {"data.channels": 1})
    before, features = probabilities(model, images), model.embed(images)
    head = Head(np.random.default_rng(0).normal(size=(4, model.num_features)), np.arange(4.0))
    derived = model.derive(head, classes=(*model.classes, "new"), temperature=2.0, reference=None)
    derived = derived.derive(rule=DecisionRule({"new": 0.0}), parent=model.model_id)
    derived.save(tmp_path / derived.file_name)

    loaded = afield.load(tmp_path)
    weights = np.exp(head(features) / 2)
    expected = weights / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(probabilities(loaded, images), expected, atol=1e-4)
    assert {each.label for each in loaded.predict(images)} == {"new"}
    assert (loaded.metadata.channels, loaded.precision) == ((1,), model.precision)
    assert loaded.model_id == derived.model_id != plain.model_id == loaded.metadata.parent
    np.testing.assert_array_equal(probabilities(model, images), before)
    if kind != "run":
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        pixels = np.stack([loaded.preprocessing(path) for path in sorted(images.rglob("*.png"))])
        found, labels = session.run(["probabilities", "label"], {"image": pixels})
        np.testing.assert_allclose(found, expected, atol=1e-4)
        assert set(labels) == {3}


@pytest.mark.parametrize("name", ["run.onnx", "int8.onnx", "calibrated.onnx"])
def test_a_file_of_the_last_release_takes_a_new_head(name, shapes, tmp_path):
    model = afield.load(RELEASES / "e08a909" / name)
    head, images = model.head, shapes / "grey"
    model.derive(Head(head.weight[::-1], head.bias[::-1])).save(tmp_path / "new.onnx")
    found = afield.load(tmp_path / "new.onnx")
    np.testing.assert_allclose(
        probabilities(found, images)[:, ::-1], probabilities(model, images), atol=1e-4
    )
    assert found.rule == model.rule and found.metadata.parent == model.model_id


def test_int8_states_no_guarantee_that_was_measured_in_float32(shapes, tmp_path, caplog):
    calibrated = afield.load(RELEASES / "e08a909/calibrated")
    afield.export(calibrated.path, tmp_path / "new.onnx", int8=True, images=shapes)
    new = afield.load(tmp_path / "new.onnx")
    assert new.rule is None and "afield calibrate" in caplog.text
    assert new.metadata.parent == calibrated.model_id

    old = onnx.load(RELEASES / "e08a909/calibrated.onnx")
    next(each for each in old.metadata_props if each.key == "precision").value = "int8"
    onnx.save(old, tmp_path / "old.onnx")
    rule = afield.load(tmp_path / "old.onnx").rule
    assert rule.thresholds == calibrated.rule.thresholds
    assert "confidence" in calibrated.rule.about and "confidence" not in rule.about


def test_other_channels_void_a_guarantee():
    model = afield.load(RELEASES / "e08a909/calibrated")
    assert model.with_settings({"data.intensity": model.metadata.intensity}) is model
    other = model.with_settings({"data.channels": 2})
    assert (other.rule.thresholds, other.rule.about) == (model.rule.thresholds, {})
    assert model.rule.about and model.preprocessing.channels != other.preprocessing.channels


def test_a_dataframe_keeps_its_index_in_an_evaluation(trained, shapes):
    paths = [shapes / "grey" / name for name in ("dot/0.png", "bar/1.png", "box/2.png")]
    columns = {"path": list(map(str, paths)), "label": [path.parent.name for path in paths]}
    frame = pytest.importorskip("pandas").DataFrame(columns, ["x", "y", "z"])
    rows = afield.evaluate(trained, frame).to_pandas("image")
    assert rows["truth"].to_dict() == frame["label"].to_dict()


def test_a_stored_shift_of_the_bias_becomes_the_head_from_before():
    adapted = afield.load(RELEASES / "4fbd2a4/adapted")
    with safetensors.safe_open(adapted.path, "np") as file:
        shift = json.loads(file.metadata()["afield"])["logit_shift"]
    expected = np.c_[adapted.head.weight, adapted.head.bias + shift]
    assert adapted.adapted and np.any(shift)
    np.testing.assert_allclose(adapted.metadata.source_head, expected)


@pytest.mark.slow
def test_the_head_of_a_traced_int8_cnn_is_found(shapes, tmp_path):
    run = train_tiny(shapes, tmp_path / "run", **TINY_CNN)
    afield.export(run, tmp_path / "x.onnx", int8=True, force=True)
    model = afield.load(tmp_path / "x.onnx")
    table = extract_features(model, shapes / "grey")
    again = extract_features(model.derive(model.head), shapes / "grey")
    np.testing.assert_allclose(again.logits, table.logits, atol=1e-3)


def test_an_id_follows_the_content(files, tmp_path):
    run, exact, rounded = (afield.load(files[kind]) for kind in KINDS)
    assert run.model_id == exact.model_id == rounded.metadata.parent != rounded.model_id
    assert afield.load(shutil.copy(run.path, tmp_path / "x.safetensors")).model_id == run.model_id
    edited = onnx.load(files["float32"])
    weights = max(edited.graph.initializer, key=lambda each: len(each.raw_data))
    weights.raw_data = bytes(len(weights.raw_data))
    onnx.save(edited, tmp_path / "edited.onnx")
    assert afield.load(tmp_path / "edited.onnx").model_id != run.model_id


def test_deriving_from_an_onnx_file_imports_no_torch(files, shapes, tmp_path):
    code = (
        "import sys, pathlib; sys.modules['torch'] = None\n"
        "import afield; from afield.inference.features import extract_features\n"
        "model = afield.load(sys.argv[1]); extract_features(model, sys.argv[2])\n"
        "model.derive(model.head, temperature=3.0).save(pathlib.Path(sys.argv[3]))"
    )
    arguments = files["int8"], shapes / "red", tmp_path / "new.onnx"
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert afield.load(tmp_path / "new.onnx").temperature == 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_scoring_on_a_gpu_agrees_with_the_cpu_and_never_stalls_it(trained):
    rng, size = np.random.default_rng(0), afield.load(trained).preprocessing.size
    batches = list(
        enumerate(list(rng.integers(0, 256, (9, size, size, 3), np.uint8)) for _ in "1234")
    )
    on_cpu, on_gpu = (afield.load(trained, device=each) for each in ("cpu", "cuda"))
    list(on_gpu.extract(batches[:1]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = list(on_gpu.extract(batches, cached=True))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for (tag, *arrays), (place, *expected) in zip(found, on_cpu.extract(batches), strict=True):
        assert tag == place
        np.testing.assert_allclose(np.hstack(arrays), np.hstack(expected), atol=1e-2)
