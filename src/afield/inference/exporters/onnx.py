"""A model as one ONNX file, from unresized bytes to probabilities."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from afield.errors import AfieldError, first_line, missing_extra
from afield.files import atomic_path
from afield.inference.classifier import Classifier
from afield.seeds import stream
from afield.version import __version__

FORMAT_VERSION = 1
_OPSET = 18  # The first whose Resize has antialiasing.
_MAX_BYTES = 2**31 - 2**24
# Of a probability. Resizing may round a pixel the other way; nothing else may differ.
_TOLERANCE_UNRESIZED, _TOLERANCE_RESIZED = 1e-3, 0.05


class _FromPixels(nn.Module):
    """From resized images, channels first and from 0 to 255, to probabilities."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model, self.temperature = model.module, model.temperature
        spec = model.module.backbone.spec
        self.register_buffer("mean", 255 * torch.tensor(spec.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(spec.std).view(3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return (self.model((pixels - self.mean) / self.std) / self.temperature).softmax(dim=1)


def export_onnx(model: Classifier, path: Path) -> float:
    """Write the file once it agrees with PyTorch, and return the largest difference found."""
    _require_exportable(model)
    graph = _traced(model)
    _prepend_resizing(graph, model.preprocessing.size)
    _describe(graph, model)
    content = graph.SerializeToString()
    difference = _check(content, model)
    with atomic_path(path) as partial:
        partial.write_bytes(content)
    return difference


def _require_exportable(model: Classifier) -> None:
    if model.module.depends_on_batch:
        raise AfieldError(
            f"{type(model.module).__name__} cannot be exported: its output for an image depends on "
            "the other images of the batch. Use `afield predict`, or train with another --method."
        )
    if sum(tensor.nbytes for tensor in model.module.state_dict().values()) > _MAX_BYTES:
        raise AfieldError("This model is over 2 GB, which one ONNX file cannot hold. Use --timm.")
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if find_spec(package) is None:
            raise missing_extra("Exporting to ONNX", "onnx onnxscript onnxruntime", "onnx")


def _traced(model: Classifier) -> Any:
    size = model.preprocessing.size
    try:
        with _hushed():
            program: Any = torch.onnx.export(
                _FromPixels(model).eval(),
                (torch.zeros(2, 3, size, size),),
                input_names=["resized"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise AfieldError(
            f"PyTorch cannot export {model.module.backbone.spec.name} to ONNX: "
            f"{first_line(error.__cause__ or error)}."
        ) from error
    return program.model_proto


@contextmanager
def _hushed() -> Iterator[None]:
    """Silence the exporter's warnings about its internals. The result is verified separately."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _prepend_resizing(model: Any, size: int) -> None:
    """Pillow's bilinear resizing: antialiased, across and then down, each time to whole bytes."""
    from onnx import TensorProto, helper, numpy_helper

    def along(axis: int, source: str, target: str) -> list[Any]:
        how: dict[str, Any] = {"mode": "linear", "antialias": 1, "exclude_outside": 1}
        before, after, sizes, exact, raised = (f"{target}_{step}" for step in range(5))
        return [
            helper.make_node("Shape", [source], [before], end=axis),
            helper.make_node("Shape", [source], [after], start=axis + 1),
            helper.make_node("Concat", [before, "image_side", after], [sizes], axis=0),
            helper.make_node("Resize", [source, "", "", sizes], [exact], **how),
            helper.make_node("Add", [exact, "image_half"], [raised]),
            helper.make_node("Floor", [raised], [target]),
        ]

    graph = model.graph
    nodes = [
        helper.make_node("Transpose", ["image"], ["image_planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Cast", ["image_planes"], ["image_floats"], to=TensorProto.FLOAT),
        *along(3, "image_floats", "image_narrowed"),
        *along(2, "image_narrowed", "resized"),
    ]
    for place, node in enumerate(nodes):
        graph.node.insert(place, node)
    graph.initializer.append(numpy_helper.from_array(np.array([size], np.int64), "image_side"))
    graph.initializer.append(numpy_helper.from_array(np.array(0.5, np.float32), "image_half"))
    shape: list[str | int] = ["batch", "height", "width", 3]
    graph.input[0].CopyFrom(helper.make_tensor_value_info("image", TensorProto.UINT8, shape))


def _describe(model: Any, classifier: Classifier) -> None:
    from onnx import helper

    graph = model.graph
    # The exporter's notes hold stack traces, with the paths of this machine.
    for part in (graph, *graph.node, *graph.value_info, *graph.initializer, *graph.output):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    described = {
        "classes": json.dumps(classifier.classes),
        "format_version": str(FORMAT_VERSION),
        "afield_version": __version__,
        "intensity": classifier.preprocessing.intensity,
        "adapted": json.dumps(classifier.adapted),
    }
    helper.set_model_props(model, described)


def _check(content: bytes, model: Classifier) -> float:
    import onnxruntime

    size, largest = model.preprocessing.size, 0.0
    trials = [
        (_test_images(3, size, size), _TOLERANCE_UNRESIZED),
        (_test_images(1, 2 * size + 5, size + 9), _TOLERANCE_RESIZED),
        (_test_images(2, size // 2 + 1, 3 * size), _TOLERANCE_RESIZED),
    ]
    for images, tolerance in trials:
        try:
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
            (found,) = session.run(["probabilities"], {"image": images})
        except Exception as error:  # onnxruntime's errors share no base class.
            raise AfieldError(
                f"onnxruntime cannot run the export, so nothing was written: {first_line(error)}."
            ) from error
        expected = [list(each.probabilities.values()) for each in model.predict(list(images))]
        difference = float(np.abs(found - np.array(expected)).max())
        if not difference <= tolerance:
            raise AfieldError(
                f"The export's probabilities differ from PyTorch's by {difference:.3g}, "
                "so nothing was written."
            )
        largest = max(largest, difference)
    return largest


def _test_images(count: int, height: int, width: int) -> np.ndarray:
    """Patches of colour with soft edges."""
    small = stream("export", height, width).integers(0, 256, (count, 6, 6, 3), np.uint8)
    return np.array([Image.fromarray(each).resize((width, height)) for each in small])
