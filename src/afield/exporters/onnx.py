"""A model as one ONNX file, from unresized bytes to probabilities."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, TensorProto, helper

from afield.errors import AfieldError
from afield.exporters.graph import Graph
from afield.exporters.traced import quantize, trace
from afield.exporters.vit import is_plain_vit, write_vit
from afield.inference.backends.onnx import OnnxClassifier
from afield.inference.backends.torch import Classifier
from afield.inference.onnx_file import describe
from afield.metrics.decision import DecisionRule

_MAX_BYTES = 2**31 - 2**24
_RESIZED = "resized"


def to_onnx(model: Classifier, int8: bool = False, images: Sequence[np.ndarray] = ()) -> bytes:
    """The file's content. For int8 it is calibrated on the preprocessed `images`."""
    op = Graph()
    _resize(op, model.preprocessing.size)
    if is_plain_vit(model.module):
        write_vit(op, model.module, _RESIZED, int8)
    else:
        traced = trace(model.module, _RESIZED)
        _append(op.model, quantize(traced, images) if int8 else traced)
    stored = describe(model.card, model.preprocessing.size, model.num_features, int8)
    helper.set_model_props(op.model, stored)
    if int8 and len(images):
        _correct_bias(op, model, images)
    op("Softmax", op("Div", "logits", float(model.temperature)), output="probabilities")
    # The only output of a model without a rule, since callers may unpack `run(None, ...)`.
    _add_output(op, "probabilities", TensorProto.FLOAT, len(model.classes))
    if model.rule is not None:
        _decide(op, model.rule, model.classes)
    return op.model.SerializeToString()


def require_exportable(model: Classifier) -> None:
    if model.depends_on_batch:
        raise AfieldError(
            f"{type(model.module).__name__} cannot be exported: its output for an image depends on "
            "the other images of the batch. Use `afield predict`, or train with another --method."
        )
    if sum(tensor.nbytes for tensor in model.module.state_dict().values()) > _MAX_BYTES:
        raise AfieldError("This model is over 2 GB, which one ONNX file cannot hold. Use --timm.")


def _resize(op: Graph, size: int) -> None:
    """Pillow's bilinear resizing: antialiased, across and then down, each time to whole bytes."""

    def along(axis: int, source: str, output: str = "") -> str:
        before, after = op("Shape", source, end=axis), op("Shape", source, start=axis + 1)
        sizes = op("Concat", before, [size], after, axis=0)
        exact = op("Resize", source, "", "", sizes, mode="linear", antialias=1, exclude_outside=1)
        return op("Floor", op("Add", exact, 0.5), output=output)

    shape: list[str | int] = ["batch", "height", "width", 3]
    op.model.graph.input.append(helper.make_tensor_value_info("image", TensorProto.UINT8, shape))
    planes = op("Cast", op("Transpose", "image", perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    along(2, along(3, planes), _RESIZED)


def _append(model: ModelProto, body: ModelProto) -> None:
    for part in ("node", "initializer", "value_info"):
        getattr(model.graph, part).extend(getattr(body.graph, part))
    model.functions.extend(body.functions)
    model.opset_import.extend(each for each in body.opset_import if each.domain)
    model.ir_version = body.ir_version


def _correct_bias(op: Graph, model: Classifier, images: Sequence[np.ndarray]) -> None:
    """Take the mean error out of the logits and the features.

    Rounded weights move all images the same way, by as much as the rest of the error. The test of
    familiarity would take that for a new domain.
    """
    rounded = OnnxClassifier(op.model.SerializeToString())
    exact, found = (list(each.score(images)) for each in (model, rounded))
    for name in ("logits", "features"):
        errors = [getattr(a, name) - getattr(b, name) for a, b in zip(found, exact, strict=True)]
        for names in (each for node in op.model.graph.node for each in (node.input, node.output)):
            names[:] = [f"rounded_{name}" if each == name else each for each in names]
        op("Sub", f"rounded_{name}", np.mean(errors, axis=0), output=name)


def _decide(op: Graph, rule: DecisionRule, classes: Sequence[str]) -> None:
    """`DecisionRule.apply`, as the outputs `label` and `review`."""

    def double(value: str | np.ndarray | float) -> str:
        return op("Cast", value, to=TensorProto.DOUBLE)

    limits = np.array([rule.thresholds.get(name, np.inf) for name in classes])
    free, reached = np.isinf(limits), double(op("GreaterOrEqual", "probabilities", limits))
    ranks = op("Add", op("Mul", reached, double(4.0)), double(2.0 * free))
    op("ArgMax", op("Add", double("probabilities"), ranks), axis=1, keepdims=0, output="label")
    count = op("ReduceSum", reached, [1], keepdims=0)
    undecided = op("Greater", count, double(1.0))
    if not free.any():
        undecided = op("Or", undecided, op("Less", count, double(1.0)))
    confidence = op("GatherElements", "probabilities", op("Unsqueeze", "label", [1]), axis=1)
    unsure = op("Less", op("Squeeze", confidence, [1]), float(rule.min_confidence))
    op("Or", undecided, unsure, output="review")
    _add_output(op, "label", TensorProto.INT64)
    _add_output(op, "review", TensorProto.BOOL)


def _add_output(op: Graph, name: str, kind: int, *shape: int) -> None:
    op.model.graph.output.append(helper.make_tensor_value_info(name, kind, ["batch", *shape]))
