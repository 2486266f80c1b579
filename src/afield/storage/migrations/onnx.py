"""The graph of an ONNX file. `model.py` migrates the metadata in it."""

import base64
import json

import onnx
import safetensors.numpy
from onnx import helper, numpy_helper

from afield.storage.migrations.steps import Steps, apply_steps


def _to_2(model: onnx.ModelProto) -> None:
    """Version 1 did not name its logits and features, and had its numbers in the graph alone."""
    graph, stored = model.graph, {each.key: each.value for each in model.metadata_props}
    constants = {each.name: each for each in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    classes, temperature = json.loads(stored["classes"]), 1.0
    last = makers[makers["probabilities"].input[0]]
    if last.op_type == "Div":
        temperature = numpy_helper.to_array(constants[last.input[1]]).item()
        last = makers[last.input[0]]
    new_names, width = {last.output[0]: "logits"}, len(classes)
    if last.op_type == "Gemm":
        new_names[last.input[0]] = "features"
        width = numpy_helper.to_array(constants[last.input[1]]).size // len(classes)
    else:
        graph.node.append(helper.make_node("Identity", ["logits"], ["features"]))
    for names in (each for node in graph.node for each in (node.input, node.output)):
        names[:] = [new_names.get(name, name) for name in names]
    description = {
        "classes": classes,
        "sources": [],
        "intensity": stored["intensity"],
        "temperature": temperature,
        "adaptation": {} if json.loads(stored["adapted"]) else None,
    }
    added = {
        "model": json.dumps(description),
        "arrays": base64.b64encode(safetensors.numpy.save({})).decode(),
        "image_size": str(numpy_helper.to_array(constants["image_side"]).item()),
        "num_features": str(width),
        "precision": "float32",
    }
    helper.set_model_props(model, stored | added)


def _to_3(model: onnx.ModelProto) -> None:
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("logits", "features"))
    # An int8 file kept the guarantee of a rule that was chosen in float32, where it may not hold.
    stored = {each.key: each for each in model.metadata_props}
    description = json.loads(stored["model"].value)
    if stored["precision"].value == "int8" and (rule := description.get("rule")):
        rule["about"] = {"labelled": rule["about"].get("labelled")}
        stored["model"].value = json.dumps(description)


_STEPS: Steps = {2: _to_2, 3: _to_3}


def migrate_graph(path: object, version: int, model: onnx.ModelProto) -> None:
    apply_steps(path, version, _STEPS, model)
