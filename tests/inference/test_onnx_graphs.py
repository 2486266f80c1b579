"""The graphs that afield writes by hand, against PyTorch and against naive transcriptions."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

from afield import Classifier, Method, Task
from afield.exporters.agreement import drawn_images
from afield.exporters.int8 import Quantized, quantize_weights, round_filters
from afield.exporters.onnx import to_onnx
from afield.exporters.vit import is_plain_vit, merge_tokens
from afield.inference.backends.onnx import OnnxClassifier
from afield.inference.metadata import ModelMetadata
from afield.inference.onnx_graph import Graph
from afield.metrics.decision import DecisionRule
from afield.models.create import rebuild_backbone
from afield.models.spec import Architecture, BackboneSpec


def random_vit(size=16, pool="token+mean", rule=None, **arguments):
    """No parameter keeps its initial zero or one, so that each must be folded in rightly."""
    torch.manual_seed(0)
    shape = {"width": 64, "depth": 3, "heads": 2, "mlp_width": 96, "patch_size": 4}
    spec = BackboneSpec("vit", Architecture("vit", shape | arguments), size, pool=pool)
    module = Method(rebuild_backbone(spec), Task(3, 1)).eval()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.08))
    return Classifier(module, ModelMetadata(("a", "b", "c"), ("s",), "auto", rule=rule), "cpu")


def run(op, outputs, **inputs):
    for name, array in inputs.items():
        op.model.graph.input.append(helper.make_tensor_value_info(name, 1, array.shape))
    op.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return onnxruntime.InferenceSession(op.model.SerializeToString()).run(None, inputs)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(axis=0))


@pytest.mark.parametrize(
    "variant",
    [
        {"layer_scale": 0.5},
        {"pool": "native", "registers": 2, "qkv_bias": False},
        {"registers": 3, "activation": "gelu_tanh"},
        {"pool": "native", "pre_norm": True, "activation": "quick_gelu", "norm_epsilon": 0.1},
    ],
)
def test_a_vit_is_written_exactly_and_quantized_closely(variant):
    model, images = random_vit(**variant), drawn_images(8, 16, 16)
    assert is_plain_vit(model.module)
    expected, exact, small = model.embed(images), to_onnx(model), to_onnx(model, int8=True)
    onnx.checker.check_model(exact, full_check=True)
    np.testing.assert_allclose(OnnxClassifier(exact).embed(images), expected, atol=2e-5)
    assert 0 < error(OnnxClassifier(small).embed(images), expected) < 0.05
    assert len(small) < 0.5 * len(exact)


@pytest.mark.parametrize(
    "variant", [{"distilled": True}, {"gated_mlp": True}, {"activation": "relu"}]
)
def test_a_vit_with_other_parts_is_left_to_the_tracer(variant):
    assert not is_plain_vit(random_vit(**variant).module)


@pytest.mark.parametrize("pool", ["native", "token+mean"])
def test_int8_with_merging_does_not_depend_on_the_batch(pool):
    model, images = random_vit(52, pool, registers=1), drawn_images(6, 52, 52)
    small = OnnxClassifier(content := to_onnx(model, int8=True))
    assert b"TopK" in content
    together = small.embed(images)
    np.testing.assert_allclose([small.embed(each)[0] for each in images], together, atol=1e-5)
    assert error(together, model.embed(images)) < 0.05


def test_calibration_takes_out_the_mean_error():
    model, images = random_vit(), drawn_images(60, 16, 16)
    expected = [each[1:3] for each in model.outputs(images[30:])]

    def mean_errors(calibration):
        found = OnnxClassifier(to_onnx(model, True, calibration)).outputs(images[30:])
        pairs = zip(
            zip(*[x[1:3] for x in found], strict=True), zip(*expected, strict=True), strict=True
        )
        return np.array([np.linalg.norm(np.subtract(*pair).mean(axis=0)) for pair in pairs])

    assert (mean_errors(images[:30]) < 0.6 * mean_errors(())).all()


@pytest.mark.parametrize("side", [4, 5])
def test_merging_follows_its_definition(side):
    tokens = np.random.default_rng(0).normal(size=(2, 2 + side**2, 6)).astype(np.float32)
    merged = merge_tokens(op := Graph(), "x", "x", 2, (side, side), fewer=5)
    found = run(op, merged[:2], x=tokens)
    for own, rows, (sizes,) in zip(tokens, *found, strict=True):
        black = [2 + i for i in range(side**2) if sum(divmod(i, side)) % 2 == 0]
        white = [i for i in range(2, len(own)) if i not in black]
        partner = {i: max(white, key=lambda j: own[i] @ own[j]) for i in black}
        black.sort(key=lambda i: own[i] @ own[partner[i]])
        groups = [[i] for i in [0, 1, *black[:-5]]]
        groups += [[j, *(i for i in black[-5:] if partner[i] == j)] for j in white]
        np.testing.assert_allclose(rows, [own[each].mean(axis=0) for each in groups], atol=1e-6)
        assert sizes.tolist() == list(map(len, groups)) and merged.length == len(groups)


@pytest.mark.parametrize("inputs", [63, 64])
def test_no_pair_of_products_overflows_16_bits(inputs):
    """That is what makes one file right both with and without VNNI."""
    rng = np.random.default_rng(0)
    weights = np.c_[rng.normal(size=(inputs, 200)), np.ones(inputs), -np.ones(inputs)]
    integers, scales = quantize_weights(weights)
    assert np.abs(integers * scales - weights).max() <= 0.5001 * scales.max()
    pairs = np.pad(integers.astype(int), [(0, inputs % 2), (0, 0)]).reshape(-1, 2, 202)
    assert 255 * pairs.clip(min=0).sum(axis=1).max() < 2**15
    assert 255 * pairs.clip(max=0).sum(axis=1).min() >= -(2**15)

    brightest = np.full((3, inputs), 10, np.float32)  # Every byte is 255.
    product = Quantized(op := Graph(), "x", "gelu").linear(weights)
    expected = brightest @ (integers * scales)
    np.testing.assert_allclose(run(op, [product], x=brightest)[0], expected, atol=0.01)


@pytest.mark.parametrize("side", [1, 3])
def test_a_filters_rounding_errors_cancel(side):
    weights = np.random.default_rng(0).normal(size=(8, 64, side, side)).astype(np.float32)
    weights[3] = 0
    rounded = round_filters(weights, 64)
    steps = np.maximum(np.abs(weights).max(axis=(1, 2, 3), keepdims=True), 1e-9) / 64
    np.testing.assert_allclose(rounded / steps, np.rint(rounded / steps), atol=1e-4)
    np.testing.assert_allclose(*(np.abs(x).max(axis=(1, 2, 3)) for x in (rounded, weights)), 1e-6)
    errors = (rounded - weights) / steps
    assert np.abs(errors).max() < 1 and np.abs(errors.sum(axis=(2, 3))).max() < 1
    assert np.abs(errors.sum(axis=(1, 2, 3))).max() <= 0.501


@pytest.mark.parametrize(
    "rule",
    [
        DecisionRule({"a": 0.25}),
        DecisionRule({"a": 0.25, "b": 0.25}, 0.3),
        DecisionRule({"a": 0.5, "b": 0.5, "c": 0.5}),
        DecisionRule({}, 0.5),
    ],
)
def test_the_graph_applies_the_decision_rule(rule):
    model, images = random_vit(rule=rule), drawn_images(40, 16, 16)
    model.module.head.weight.data *= 5
    model.module.head.bias.data -= model.module.head(torch.tensor(model.embed(images))).mean(0)
    session = onnxruntime.InferenceSession(content := to_onnx(model))
    labels, review = session.run(["label", "review"], {"image": np.stack(images)})
    expected = [(each.label, each.review) for each in model.predict(images)]
    assert [(model.classes[x], y) for x, y in zip(labels, review, strict=True)] == expected
    assert [(x.label, x.review) for x in OnnxClassifier(content).predict(images)] == expected
    assert len(set(expected)) > 2
