"""An ONNX file rewritten for one image of the model's own size, as OpenCV needs it."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from afield.config.sizes import height_width
from afield.errors import AfieldError, first_line
from afield.inference.onnx_file import keep_only, parse, serialize
from afield.inference.onnx_fixed import is_fixed_size
from afield.inference.onnx_graph import IR_VERSION, Graph
from afield.inference.predictor import Predictor


def to_fixed_size(content: bytes, source: Predictor) -> bytes:
    """The same model without its resizing, and with all that depends on shapes worked out."""
    model, about, _ = parse(content, source.path)
    if is_fixed_size(model):
        return content
    graph, size = model.graph, source.preprocessing.size
    resizing = [place for place, node in enumerate(graph.node) if "resized" in node.output]
    if about.precision != "float32" or not resizing:
        kind = "in int8" if resizing else "of an early format"
        raise AfieldError(f"{source.path} is {kind}. For --fixed-size, export the run itself.")
    del graph.node[resizing[0]], graph.input[:], graph.value_info[:]
    keep_only(graph, ["logits", "features"])
    for node in graph.node:
        node.input[:] = ["image" if name == "resized" else name for name in node.input]
    shape = [1, 3, *height_width(size)]
    graph.input.append(helper.make_tensor_value_info("image", TensorProto.FLOAT, shape))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("logits", "features"))
    folded = _fold_constants(model)
    folded.ir_version = IR_VERSION
    _set_gates_apart(folded.graph)
    _drop_nan_guards(folded.graph)
    _reorder_gelus(folded.graph)
    _replace_top_k(folded)
    fixed = serialize(folded, about, model_id=source.model_id)
    try:
        onnx.checker.check_model(fixed)
    except onnx.checker.ValidationError as error:
        raise AfieldError(
            f"This backbone has an operator that OpenCV 4 lacks: {first_line(error)}. "
            "Export it without --fixed-size, for ONNX Runtime."
        ) from error
    return fixed


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """At the basic level, onnxruntime's rewrites keep to the standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(path := Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(path)


def _set_gates_apart(graph: onnx.GraphProto) -> None:
    """Put an Identity after each squeeze-and-excitation gate.

    OpenCV takes x * HardSigmoid(y) for HardSwish(y), with no error, and MobileNetV3 is then wrong.
    """
    nodes, gates = list(graph.node), {}
    del graph.node[:]
    for node in nodes:
        if node.op_type == "HardSigmoid":
            gates[node.output[0]] = node.input[0]
        for place, name in enumerate(node.input if node.op_type == "Mul" else ()):
            if name in gates and gates[name] not in node.input:
                node.input[place] = apart = f"{node.output[0]}_gate_{place}"
                graph.node.append(helper.make_node("Identity", [name], [apart], apart))
        graph.node.append(node)


def _drop_nan_guards(graph: onnx.GraphProto) -> None:
    """OpenCV has no IsNaN, which PyTorch puts after attention in case a row is all masked."""
    tested = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "IsNaN"}
    for node in graph.node:
        if node.op_type == "Where" and tested.get(node.input[0]) == node.input[2]:
            node.op_type = "Identity"
            del node.input[:2]


def _reorder_gelus(graph: onnx.GraphProto) -> None:
    """From PyTorch's x * (0.5 * (erf + 1)), on which OpenCV crashes, to (x * (erf + 1)) * 0.5."""
    constants = {each.name for each in graph.initializer}
    readers = {name: node for node in graph.node for name in node.input}
    for node in graph.node:
        chain = [node]
        while node.op_type == "Erf" and len(chain) < 4 and chain[-1].output[0] in readers:
            chain.append(readers[chain[-1].output[0]])
        if [each.op_type for each in chain] == ["Erf", "Add", "Mul", "Mul"]:
            _, plus, first, second = chain
            if halves := constants.intersection(first.input):
                x = next(name for name in second.input if name != first.output[0])
                first.input[:], second.input[:] = [x, plus.output[0]], [first.output[0], *halves]


def _replace_top_k(model: onnx.ModelProto) -> None:
    """OpenCV 4.10 has no TopK, which gives a detector the largest of its row of patches' distances.

    The r-th largest value, from 0, is the least of those that at most r others exceed.
    """
    graph, op = model.graph, Graph(model, "top")
    constants, nodes = {each.name: each for each in graph.initializer}, list(graph.node)
    read = {name for node in nodes for name in node.input}
    del graph.node[:]
    for node in nodes:
        if node.op_type != "TopK" or node.output[1] in read or node.input[1] not in constants:
            graph.node.append(node)
            continue
        row, count = node.input[0], numpy_helper.to_array(constants[node.input[1]]).item()
        column = op("Reshape", row, [-1, 1])
        ranks = op("ReduceSum", op("Cast", op("Greater", row, column), to=TensorProto.FLOAT), [1])
        beyond = op(
            "Cast", op("Greater", ranks, np.arange(count)[None] + 0.5), to=TensorProto.FLOAT
        )
        op("ReduceMin", op("Add", column, op("Mul", beyond, 1e9)), [0], output=node.output[0])
