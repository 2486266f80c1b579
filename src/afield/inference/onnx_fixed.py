"""The form of a fixed-size ONNX file, which is the one that OpenCV 4 reads rightly."""

from onnx import ModelProto, TensorProto, helper, numpy_helper

_OPSET = 17  # From 18 on, a reduction's axes are an input, which OpenCV ignores with no error.


def is_fixed_size(model: ModelProto) -> bool:
    """Whether it takes one resized image as floats, and not any images as bytes."""
    return any(each.type.tensor_type.elem_type == TensorProto.FLOAT for each in model.graph.input)


def lower(model: ModelProto) -> None:
    """Rewrite its operators for opset 17, and state that every output is of one image."""
    graph = model.graph
    constants = {each.name: each for each in graph.initializer}
    for node in graph.node:
        how = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        how.pop("allowzero", None)  # No shape has a zero.
        if node.op_type == "Split":
            how.pop("num_outputs", None)
        elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            how.pop("noop_with_empty_axes", None)
            if len(node.input) > 1:
                how["axes"] = numpy_helper.to_array(constants[node.input.pop()]).tolist()
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(*each) for each in how.items())
    used = {name for node in graph.node for name in node.input}
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in used:
            del graph.initializer[place]
    for output in graph.output:
        for batch in output.type.tensor_type.shape.dim[:1]:
            batch.dim_value = 1
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", _OPSET))
