"""An ONNX file: a graph, and in its `metadata_props` all that afield knows of the model."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import safetensors
import safetensors.numpy
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper
from scipy.special import logit

from afield.config.sizes import ImageSize, parse_size
from afield.errors import AfieldError, first_line
from afield.heads import Head
from afield.inference.metadata import ModelMetadata
from afield.inference.novelty import Gaussians, unit
from afield.inference.onnx_fixed import is_fixed_size, lower
from afield.inference.onnx_graph import Graph
from afield.inference.pooling import TilePooling
from afield.inference.predictor import ID_LENGTH
from afield.metrics.decision import DecisionRule
from afield.storage.migrations.model import FORMAT_VERSION, migrate_model
from afield.storage.migrations.onnx import migrate_graph
from afield.targets import MultiLabelTarget
from afield.version import __version__


class Description(NamedTuple):
    """What an ONNX file says of itself."""

    metadata: ModelMetadata
    image_size: ImageSize
    num_features: int
    precision: str


def serialize(
    body: onnx.ModelProto, about: Description, head: Head | None = None, model_id: str | None = None
) -> bytes:
    """The file for a graph that computes `features` and, unless a `head` is given, `logits`.

    Without a `model_id`, it gets one from its content.
    """
    model, metadata = onnx.ModelProto(), about.metadata
    model.CopyFrom(body)
    write_outputs(model, metadata, about.num_features, head)
    if is_fixed_size(model):
        lower(model)
    stored = {  # All but the last two are for programs that do not have afield.
        "classes": json.dumps(metadata.classes),
        "format_version": str(FORMAT_VERSION),
        "afield_version": __version__,
        "intensity": metadata.intensity,
        "channels": json.dumps(metadata.channels),
        "adapted": json.dumps(metadata.adapted),
        "rule": json.dumps(metadata.rule and metadata.rule.to_json()),
        "precision": about.precision,
        "image_size": str(about.image_size),
        "num_features": str(about.num_features),
        "model": json.dumps(metadata.to_json()),
        "arrays": base64.b64encode(safetensors.numpy.save(metadata.to_arrays())).decode(),
    }
    digest = _checksum(model.graph, stored)
    stored |= {"model_id": model_id or digest[:ID_LENGTH], "sha256": digest}
    onnx.helper.set_model_props(model, stored)
    return model.SerializeToString()


def parse(content: bytes, path: Path | None) -> tuple[onnx.ModelProto, Description, Head | None]:
    """The inverse of `serialize`."""
    try:
        model = onnx.load_from_string(content)
        if "afield_version" not in _properties(model):
            raise AfieldError(
                f"{path} was not written by afield, or has lost its metadata. "
                "Make it with `afield export RUN --output FILE.onnx`."
            )
        version = int(_properties(model)["format_version"])
        migrate_graph(path, version, model)
        stored, head = _properties(model), read_head(model.graph)
        document = json.loads(stored["model"])
        arrays = safetensors.numpy.load(base64.b64decode(stored["arrays"]))
        if head is not None:
            arrays["head"] = np.c_[head.weight, head.bias]
        migrate_model(path, version, document, arrays)
        sizes = parse_size(stored["image_size"], "Its size"), int(stored["num_features"])
        metadata = ModelMetadata.from_stored(document, arrays)
        return model, Description(metadata, *sizes, stored["precision"]), head
    except (DecodeError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise AfieldError(
            f"{path} is damaged or is no ONNX file ({first_line(error)}). "
            "Copy it again from where it came, or export it again."
        ) from error


def identify(model: onnx.ModelProto) -> str:
    """The stored id or, if another program has changed the file since, a hash of its content."""
    stored = _properties(model)
    digest = _checksum(model.graph, stored)
    return stored.get("model_id", digest) if stored.get("sha256") == digest else digest


def _properties(model: onnx.ModelProto) -> dict[str, str]:
    return {each.key: each.value for each in model.metadata_props}


def _checksum(graph: onnx.GraphProto, stored: dict[str, str]) -> str:
    digest = hashlib.sha256(graph.SerializeToString(deterministic=True))
    digest.update(f"{stored['model']}{stored['arrays']}".encode())
    return digest.hexdigest()


def write_outputs(
    model: ModelProto, metadata: ModelMetadata, num_features: int, head: Head | None = None
) -> None:
    """Replace all that follows the tensor `logits` or, with a `head`, the tensor `features`."""
    keep_only(model.graph, ["features"] if head else ["features", "logits"])
    if head:
        Graph(model, "head")("Gemm", "features", head.weight, head.bias, transB=1, output="logits")
    op, classes = Graph(model, "output"), metadata.classes
    logits, features = _pool(op, metadata.pooling) if metadata.pooling else ("logits", "features")
    target, scaled = metadata.target, op("Div", logits, float(metadata.temperature))
    op("Sigmoid" if target.multi_label else "Softmax", scaled, output="probabilities")
    _add_output(op, "probabilities", TensorProto.FLOAT, len(classes))
    if has_novelty := metadata.is_detector or metadata.marks_unknown:
        _novelty(op, metadata, features, num_features)
    if isinstance(target, MultiLabelTarget):
        # In log-odds, since a runtime's sigmoid is inexact near 0 and 1.
        op("GreaterOrEqual", scaled, logit(np.array(target.thresholds)), output="labels")
        _add_output(op, "labels", TensorProto.BOOL, len(classes))
    elif metadata.rule is not None:
        _decide(op, metadata.rule, classes)
    _add_output(op, "logits", TensorProto.FLOAT, len(classes))
    _add_output(op, "features", TensorProto.FLOAT, num_features)
    if has_novelty:
        _add_output(op, "novelty", TensorProto.FLOAT)
    if metadata.pooling:
        _add_output(op, "tile_scores", TensorProto.FLOAT, len(metadata.pooling.scorer.bias))
        for output in model.graph.output:
            if output.name not in ("logits", "features", "tile_scores"):
                output.type.tensor_type.shape.dim[0].dim_value = 1


def read_head(graph: GraphProto) -> Head | None:
    """The linear head from `features` to `logits`, if that is what the graph has.

    In int8, `rounded_features` and `rounded_logits` are those before their mean error is taken out.
    The head is in float32, so it also leads from the one corrected tensor to the other.
    """
    constants = {each.name: each for each in graph.initializer}
    ends = {("features", "logits"), ("rounded_features", "rounded_logits")}
    for node in graph.node:
        is_head = node.op_type == "Gemm" and (node.input[0], node.output[0]) in ends
        if is_head and all(name in constants for name in node.input[1:]):
            weight, *bias = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
            if not any(each.name == "transB" and each.i for each in node.attribute):
                weight = weight.T
            return Head(weight, bias[0] if bias else np.zeros(len(weight), np.float32))
    return None


def keep_only(graph: GraphProto, tensors: Sequence[str]) -> None:
    """Delete the outputs, and all that these tensors do not depend on."""
    needed = set(tensors)
    for place in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[place].output):
            del graph.node[place]
        else:
            needed.update(graph.node[place].input)
    for part in (graph.initializer, graph.value_info):
        for place in reversed(range(len(part))):
            if part[place].name not in needed:
                del part[place]
    del graph.output[:]


def _pool(op: Graph, pooling: TilePooling) -> tuple[str, str]:
    """`TilePooling`: the logits and features of the one image whose tiles the batch is.

    The input is renamed, so that a program that would feed whole images fails at once.
    """
    op.model.graph.input[0].name = "tiles"
    for node in op.model.graph.node:
        node.input[:] = ["tiles" if name == "image" else name for name in node.input]
    scorer, rows = pooling.scorer, ["logits", "features"]
    scores = op("Gemm", "features", scorer.weight, scorer.bias, transB=1, output="tile_scores")
    if pooling.top:
        scores = scores if pooling.separately else op("ReduceMax", scores, [1])
        count = op("Min", op("Shape", scores, end=1), [pooling.top])
        chosen = op("Reshape", op.several(2, "TopK", scores, count, axis=0)[1], [-1])
        rows = [op("Gather", each, chosen, axis=0) for each in rows]
    return op("ReduceMean", rows[0], [0]), op("ReduceMean", rows[1], [0])


def _decide(op: Graph, rule: DecisionRule, classes: Sequence[str]) -> None:
    """`DecisionRule.apply`, as the outputs `label` and `review`, and `unknown` if it has one.

    It is arithmetic on rows of float32, since OpenCV 4 has no other tensors, and OpenCV 4.14
    gets ArgMax wrong.
    """

    def holds(comparison: str, left: str, right: str | np.ndarray | float) -> str:
        return op("Cast", op(comparison, left, right), to=TensorProto.FLOAT)

    def is_any(row: str, output: str) -> None:
        op("Greater", op("ReduceMax", row, [1], keepdims=0), 0.5, output=output)

    free = np.array([[name not in rule.thresholds for name in classes]])
    limits = np.array([[rule.thresholds.get(name, 2.0) for name in classes]])
    reached = holds("GreaterOrEqual", "probabilities", limits)
    ranks = op("Add", op("Mul", reached, 2.0), 1.0 * free)
    behind = holds("Less", ranks, op("ReduceMax", ranks, [1]))
    candidates = op("Sub", "probabilities", op("Mul", behind, 2.0))
    count, confidence = op("ReduceSum", reached, [1]), op("ReduceMax", candidates, [1])
    passed_over = op("Mul", holds("Less", candidates, confidence), float(len(classes)))
    indices = op("Add", passed_over, np.arange(len(classes), dtype=float)[None])
    op("Cast", op("ReduceMin", indices, [1], keepdims=0), to=TensorProto.INT64, output="label")
    doubts = [holds("Greater", count, 1.5), holds("Less", confidence, float(rule.min_confidence))]
    if not free.any():
        doubts.append(holds("Less", count, 0.5))
    if rule.max_novelty is not None:  # A novelty that is NaN is unknown too.
        known = holds("LessOrEqual", op("Reshape", "novelty", [-1, 1]), float(rule.max_novelty))
        doubts.append(holds("Less", known, 0.5))
        is_any(doubts[-1], "unknown")
    is_any(op("Concat", *doubts, axis=1), "review")
    _add_output(op, "label", TensorProto.INT64)
    _add_output(op, "review", TensorProto.BOOL)
    if rule.max_novelty is not None:
        _add_output(op, "unknown", TensorProto.BOOL)


def _novelty(op: Graph, metadata: ModelMetadata, features: str, num_features: int) -> None:
    """`ModelMetadata.novelty`, as the tensor `novelty`."""

    def of_unit_length(points: str) -> str:
        return op("Div", points, op("Max", op("ReduceL2", points, [1]), 1e-12))

    def whiten(points: str, gaussians: Gaussians) -> str:
        scales = gaussians.variances.astype(np.float64) ** -0.5
        if not len(gaussians.axes):
            return op("Mul", points, scales[-1])
        along = op("Mul", op("MatMul", points, gaussians.axes.T), scales[:-1] - scales[-1])
        return op("Add", op("Mul", points, scales[-1]), op("MatMul", along, gaussians.axes))

    def distance(gaussians: Gaussians) -> str:
        points = op("Unsqueeze", whiten(of_unit_length(features), gaussians), [1])
        # From differences, since float32 would lose a small distance in an expanded square.
        lengths = op("ReduceL2", op("Sub", points, gaussians.centres), [2], keepdims=0)
        return op("ReduceMin", lengths, [1], keepdims=0)

    site, reference = metadata.site_classes, metadata.reference
    if site is not None:
        points = whiten(op("Sub", of_unit_length(features), site.centre), site.classes)
        cosines = op("MatMul", of_unit_length(points), unit(site.classes.centres).T)
        terms = op("Sub", 1.0, op("ReduceMax", cosines, [1], keepdims=0)), distance(site.background)
        scaled = (op("Div", *each) for each in zip(terms, site.scales, strict=True))
        op("Max", *scaled, output="novelty")
    elif reference is None or reference.ends_in_novelty:
        last = op("Slice", features, [num_features - 1], [num_features], [1])
        op("ReduceSum", last, [1], keepdims=0, output="novelty")  # OpenCV fails on a Gather.
    else:
        op("Div", distance(reference.directions), reference.usual_distance, output="novelty")


def _add_output(op: Graph, name: str, kind: int, *shape: int) -> None:
    op.model.graph.output.append(helper.make_tensor_value_info(name, kind, ["batch", *shape]))
