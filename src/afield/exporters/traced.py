"""Any network as an ONNX graph, through PyTorch's exporter."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from onnx import ModelProto, numpy_helper
from torch import Tensor, nn

from afield.config.sizes import height_width
from afield.errors import AfieldError, first_line
from afield.exporters.int8 import Quantized, round_filters
from afield.inference.onnx_graph import OPSET, Graph
from afield.models.classifier import ClassifierModule

_LEVELS = 64  # Those of onnxruntime's `reduce_range`, which then has nothing left to round.
_LEAST_WEIGHTS = 2**12  # Smaller matrices stay in float.
_LEAST_CONVOLUTION_FRACTION = 0.2  # Below it, as in ConvNeXt or Swin, convolutions stay in float.


class _FromPixels(nn.Module):
    """From resized images, channels first and from 0 to 255, to logits and features."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: ClassifierModule) -> None:
        super().__init__()
        self.model, spec = model, model.backbone.spec
        self.register_buffer("mean", 255 * torch.tensor(spec.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(spec.std).view(3, 1, 1))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        model, images = self.model, (pixels - self.mean) / self.std
        features = model.features(images)
        return model.head(features) if model.ends_in_head() else model(images), features


def trace(model: ClassifierModule, pixels: str) -> ModelProto:
    """From the input named `pixels` to the outputs `logits` and `features`."""
    spec = model.backbone.spec
    try:
        with _hushed():
            program: Any = torch.onnx.export(
                _FromPixels(model).eval(),
                (torch.zeros(2, 3, *height_width(spec.image_size)),),
                input_names=[pixels],
                output_names=["logits", "features"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise AfieldError(
            f"PyTorch cannot export {spec.name} to ONNX: {first_line(error.__cause__ or error)}."
        ) from error
    traced = program.model_proto
    graph = traced.graph
    # The exporter's notes hold stack traces, with the paths of this machine.
    for part in (graph, *graph.node, *graph.value_info, *graph.initializer, *graph.output):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    return traced


def quantize(model: ModelProto, images: Sequence[np.ndarray]) -> ModelProto:
    """The traced `model` in int8. The ranges of convolutions are measured on `images`."""
    sizes = {each.name: int(np.prod(each.dims)) for each in model.graph.initializer}
    convolved = sum(sizes.get(n.input[1], 0) for n in model.graph.node if n.op_type == "Conv")
    if convolved >= _LEAST_CONVOLUTION_FRACTION * sum(sizes.values()):
        model = _quantize_convolutions(model, images)
    _quantize_products(model)
    return model


def _quantize_convolutions(model: ModelProto, images: Sequence[np.ndarray]) -> ModelProto:
    from onnxruntime import quantization

    filters = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for each in model.graph.initializer:
        if each.name in filters:
            rounded = round_filters(numpy_helper.to_array(each), _LEVELS)
            each.CopyFrom(numpy_helper.from_array(rounded, each.name))
    name = model.graph.input[0].name
    feeds = ({name: each.transpose(2, 0, 1)[None].astype(np.float32)} for each in images)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    with TemporaryDirectory() as folder, _hushed():
        quantization.quantize_static(
            model,
            path := Path(folder, "int8.onnx"),
            Reader(),
            op_types_to_quantize=["Conv", "Relu", "Clip", "Add", "MaxPool"],
            nodes_to_exclude=_outside_convolutions(model),
            per_channel=True,
            reduce_range=True,  # 7-bit weights cannot saturate without VNNI.
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(path)


def _outside_convolutions(model: ModelProto) -> list[str]:
    """The nodes that do not work on feature maps, such as the sums of an encoder after a CNN."""
    maps: set[str] = set()
    for node in model.graph.node:
        keeps_maps = node.op_type not in ("Reshape", "Transpose", "Flatten", "Shape")
        if node.op_type == "Conv" or (keeps_maps and not maps.isdisjoint(node.input)):
            maps.update(node.output)
    return [node.name for node in model.graph.node if maps.isdisjoint(node.output)]


def _quantize_products(model: ModelProto) -> None:
    """Replace each product with a constant matrix, except the head's."""
    graph, op = model.graph, Graph(model, "int8")
    constants, nodes = {each.name: each for each in graph.initializer}, list(graph.node)
    del graph.node[:]
    for node in nodes:
        how = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        plain = not how.get("transA") and how.get("alpha", 1) == how.get("beta", 1) == 1
        is_product = node.op_type in ("MatMul", "Gemm") and plain and "logits" not in node.output
        stored = constants.get(node.input[1]) if is_product else None
        if stored is None or len(stored.dims) != 2 or np.prod(stored.dims) < _LEAST_WEIGHTS:
            graph.node.append(node)
            continue
        weights = numpy_helper.to_array(stored)
        weights = weights.T if how.get("transB") else weights
        rows = op("Flatten", node.input[0], axis=-1)
        result = Quantized(op, rows, "any").linear(weights)
        for bias in filter(None, node.input[2:]):
            result = op("Add", result, bias)
        shape = op("Concat", op("Shape", node.input[0], end=-1), [weights.shape[1]], axis=0)
        op("Reshape", result, shape, output=node.output[0])
    used = {name for node in graph.node for name in node.input}
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name in constants.keys() - used:
            del graph.initializer[place]


@contextmanager
def _hushed() -> Iterator[None]:
    """Silence the tools' warnings about their internals. The result is verified separately."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # Or onnxruntime gives the root logger a handler, and every later warning is printed twice.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(placeholder)
        logging.disable(before)
