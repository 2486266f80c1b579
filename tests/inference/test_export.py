import copy
import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from support import TINY_CNN, train_tiny

import afield
from afield.exporters import onnx as onnx_export
from afield.exporters import traced, vit
from afield.inference.backends.onnx import OnnxClassifier

slow = pytest.mark.slow
FAMILIES = [
    ("test_resnet", 32),
    ("convtran:test_resnet", 96),
    pytest.param("deit_tiny_distilled_patch16_224", 32, marks=slow),
    pytest.param("t2t_vit_t_14", 32, marks=slow),
    pytest.param("t2t_vit_14", 32, marks=slow),
    pytest.param("swin_tiny_patch4_window7_224", 64, marks=slow),
    pytest.param("restran18", 64, marks=slow),
    pytest.param("alexnet", 96, marks=slow),
]


def assert_same_answers(path, run, images):
    session, model = onnxruntime.InferenceSession(path), afield.load(run)
    (found,) = session.run(["probabilities"], {"image": images})
    expected = [list(each.probabilities.values()) for each in model.predict(list(images))]
    np.testing.assert_allclose(found, expected, atol=0.01)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes


def tracing_once():
    graphs = []

    def trace(*arguments):
        graphs.append(graphs[0] if graphs else traced.trace(*arguments))
        return copy.deepcopy(graphs[0])

    return trace


def enlarged(folder, size):
    return np.stack([Image.open(path).resize(size) for path in sorted(folder.rglob("[01].png"))])


def test_an_adapted_stylized_vit_runs_at_any_size(cli, trained, shapes, tmp_path):
    run = afield.adapt(trained, shapes / "grey", tmp_path / "run", progress=False)
    path = tmp_path / "model.onnx"
    assert cli("export", run.path, "--output", path).code == 0
    for count, size in ((1, (16, 16)), (6, (301, 97)), (2, (5, 9))):
        assert_same_answers(path, run, enlarged(shapes / "grey", size)[:count])
    assert trained.summary["stylize"] == "atfs"
    operations = {node.op_type for node in onnx.load(path).graph.node}
    assert not {each for each in operations if each.startswith(("Random", "TopK", "Scatter"))}
    assert b"site-packages" not in path.read_bytes()


@pytest.mark.parametrize(("backbone", "size"), FAMILIES)
def test_every_backbone_family_exports(backbone, size, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "trace", tracing_once())
    settings = {"model.pretrained": False, "data.max_validation": 3, "convtran.mask": 3}
    options = {"backbone": backbone, "image_size": size, "steps": 0, "set": settings}
    run = train_tiny(shapes / "red", tmp_path / "run", None, **options)
    afield.export(run, tmp_path / "model.onnx")
    assert_same_answers(tmp_path / "model.onnx", run, enlarged(shapes / "red", (200, 130)))

    model, images = afield.load(run), enlarged(shapes / "red", (size, size))
    small = OnnxClassifier(onnx_export.to_onnx(model, int8=True, images=images))
    expected, found = model.embed(images), small.embed(images)
    assert 0 < np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
    np.testing.assert_allclose(small.embed(images[:1]), found[:1], rtol=1e-3, atol=1e-3)
    shutil.rmtree(tmp_path)


def test_a_graph_that_disagrees_is_not_written(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(vit, "_array", lambda tensor: -tensor.detach().numpy())
    with pytest.raises(afield.AfieldError, match="differ from PyTorch's"):
        afield.export(trained, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["mtl", "arm"])
def test_a_method_that_reads_the_batch_is_refused(method, cli, shapes, tmp_path):
    run = train_tiny(shapes, tmp_path / "run", method=method, steps=0)
    result = cli("export", run.path, "--output", tmp_path / "model.onnx")
    assert result.code == 2 and "depends on the other images" in result.err


@pytest.mark.parametrize("options", [{"set": {"model.pool": "native"}}, TINY_CNN])
def test_plain_timm_loads_the_backbone(options, cli, shapes, tmp_path):
    run = train_tiny(shapes, tmp_path / "run", **options)
    assert cli("export", run.path, "--timm", tmp_path / "timm").code == 0
    network = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    image = Image.open(shapes / "red/box/0.png").resize((50, 70))
    with torch.no_grad():
        features = network(transform(image)[None])
    np.testing.assert_allclose(features, afield.load(run).embed(image), atol=1e-4)

    (tmp_path / "timm/config.json").write_text("{}")
    assert "was edited" in cli("export", run.path, "--timm", tmp_path / "timm").err
    assert "is a run" in cli("export", run.path, "--timm", run.path, "--overwrite").err
