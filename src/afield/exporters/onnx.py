"""A model as one ONNX file, from unresized bytes to probabilities."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import ModelProto, TensorProto, helper

from afield.config.sizes import ImageSize, height_width
from afield.errors import AfieldError
from afield.exporters.traced import quantize, trace
from afield.exporters.vit import is_plain_vit, write_vit
from afield.inference.backends.onnx import OnnxClassifier
from afield.inference.backends.torch import Classifier
from afield.inference.onnx_file import Description, serialize
from afield.inference.onnx_graph import Graph

_MAX_BYTES = 2**31 - 2**24
_RESIZED = "resized"
_PRECISION = {False: "float32", True: "int8"}


def to_onnx(
    model: Classifier,
    int8: bool = False,
    images: Sequence[np.ndarray] = (),
    parent: str | None = None,
) -> bytes:
    """The file's content. int8 needs preprocessed `images` to calibrate on, and a `parent` id."""
    op = Graph()
    _resize(op, model.preprocessing.size)
    if is_plain_vit(model.module):
        write_vit(op, model.module, _RESIZED, int8)
    else:
        traced = trace(model.module, _RESIZED)
        _append(op.model, quantize(traced, images) if int8 else traced)
    metadata = replace(model.metadata, parent=parent) if int8 else model.metadata
    about = Description(metadata, model.preprocessing.size, model.num_features, _PRECISION[int8])
    if int8 and len(images):
        _correct_bias(op, model, OnnxClassifier(serialize(op.model, about)), images)
    # In float32 it is the same model, so it keeps the id.
    return serialize(op.model, about, model_id=None if int8 else model.model_id)


def require_exportable(model: Classifier) -> None:
    if model.depends_on_batch:
        raise AfieldError(
            f"{type(model.module).__name__} cannot be exported: its output for an image depends on "
            "the other images of the batch. Use `afield predict`, or train with another --method."
        )
    if sum(tensor.nbytes for tensor in model.module.state_dict().values()) > _MAX_BYTES:
        raise AfieldError("This model is over 2 GB, which one ONNX file cannot hold. Use --timm.")


def _resize(op: Graph, size: ImageSize) -> None:
    """Pillow's bilinear resizing: antialiased, across and then down, each time to whole bytes."""

    def along(axis: int, source: str, output: str = "") -> str:
        before, after = op("Shape", source, end=axis), op("Shape", source, start=axis + 1)
        sizes = op("Concat", before, [height_width(size)[axis - 2]], after, axis=0)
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


def _correct_bias(
    op: Graph, model: Classifier, rounded: OnnxClassifier, images: Sequence[np.ndarray]
) -> None:
    """Take the mean error out of the logits and the features.

    Rounded weights move all images the same way, by as much as the rest of the error. The shift
    test would take that for a new domain.
    """
    exact, found = (list(each.score(images)) for each in (model, rounded))
    for name in ("logits", "features"):
        errors = [getattr(a, name) - getattr(b, name) for a, b in zip(found, exact, strict=True)]
        for names in (each for node in op.model.graph.node for each in (node.input, node.output)):
            names[:] = [f"rounded_{name}" if each == name else each for each in names]
        op("Sub", f"rounded_{name}", np.mean(errors, axis=0), output=name)
