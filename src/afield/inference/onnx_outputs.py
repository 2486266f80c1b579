"""The end of an ONNX file's graph: from `features` through the head to the outputs."""

from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from afield.heads import Head
from afield.inference.metadata import ModelMetadata
from afield.inference.onnx_graph import Graph
from afield.metrics.decision import DecisionRule


def write_outputs(
    model: ModelProto, metadata: ModelMetadata, num_features: int, head: Head | None = None
) -> None:
    """Replace all that follows the tensor `logits` or, with a `head`, the tensor `features`."""
    _keep_only(model.graph, ["features"] if head else ["features", "logits"])
    if head:
        Graph(model, "head")("Gemm", "features", head.weight, head.bias, transB=1, output="logits")
    op, classes = Graph(model, "output"), metadata.classes
    op("Softmax", op("Div", "logits", float(metadata.temperature)), output="probabilities")
    _add_output(op, "probabilities", TensorProto.FLOAT, len(classes))
    if metadata.rule is not None:
        _decide(op, metadata.rule, classes)
    _add_output(op, "logits", TensorProto.FLOAT, len(classes))
    _add_output(op, "features", TensorProto.FLOAT, num_features)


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


def _keep_only(graph: GraphProto, tensors: Sequence[str]) -> None:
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
    doubtful = op("Less", op("Squeeze", confidence, [1]), float(rule.min_confidence))
    op("Or", undecided, doubtful, output="review")
    _add_output(op, "label", TensorProto.INT64)
    _add_output(op, "review", TensorProto.BOOL)


def _add_output(op: Graph, name: str, kind: int, *shape: int) -> None:
    op.model.graph.output.append(helper.make_tensor_value_info(name, kind, ["batch", *shape]))
