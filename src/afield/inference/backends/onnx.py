"""An exported model in onnxruntime. Nothing here imports torch."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from afield.data.loading.threads import default_threads
from afield.errors import AfieldError, first_line
from afield.inference.onnx_file import damaged, read_description
from afield.inference.predictor import Batches, Predictor, Tag

_PIXELS_PER_THREAD = 224**2  # Of a batch. With more, its tensors leave the caches.


class OnnxClassifier(Predictor):
    """An ONNX file from `afield.export`, as `afield.load` returns it. It runs on the CPU.

    Attributes:
        precision: "float32" or "int8".
    """

    def __init__(self, content: bytes, path: Path | None = None) -> None:
        try:
            model = onnx.load_from_string(content)
        except DecodeError as error:
            raise damaged(path, error) from error
        stored = {each.key: each.value for each in model.metadata_props}
        card, size, num_features, self.precision = read_description(path, stored)
        if size is None:
            (side,) = (each for each in model.graph.initializer if each.name == "image_side")
            size = onnx.numpy_helper.to_array(side).item()
        super().__init__(card, size, num_features, path)
        self._threads = _threads()
        # The file leaves these out of its outputs. Protobuf merges messages that follow each other.
        wanted = ["logits", "features"] if num_features else []
        outputs = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in wanted])
        del model
        content += onnx.ModelProto(graph=outputs).SerializeToString()
        self._session = self._start(content)

    def extract(
        self, batches: Batches[Tag], *, features: bool = True, cached: bool = False
    ) -> Iterator[tuple[Tag, np.ndarray, np.ndarray]]:
        for tag, pixels in batches:
            if not len(pixels):
                yield tag, np.zeros((0, 0)), np.zeros((0, 0))
            elif self.num_features:
                logits, rows = self.run(["logits", "features"], pixels)
                yield tag, logits, rows
            else:
                (shares,) = self.run(["probabilities"], pixels)
                yield tag, np.log(np.maximum(shares, 1e-37)), shares[:, :0]

    def scoring_order(self, count: int) -> tuple[Sequence[int], int]:
        size = round(self._threads * _PIXELS_PER_THREAD / self.preprocessing.size**2)
        return range(count), min(32, max(size, self._threads))

    def embed(self, images: object) -> np.ndarray:
        if not self.num_features:
            raise AfieldError(f"{self.path} is of an older format without features. Export again.")
        return super().embed(images)

    def run(self, outputs: Sequence[str], images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The named outputs of the graph, for RGB images of any one size."""
        try:
            return self._session.run(outputs, {"image": np.stack(images)})
        except Exception as error:  # onnxruntime's errors share no base class.
            raise self._cannot_run(error) from error

    def _start(self, content: bytes) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        # Between batches the cores are needed for decoding.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise self._cannot_run(error) from error

    def _cannot_run(self, error: Exception) -> AfieldError:
        return AfieldError(
            f"onnxruntime {onnxruntime.__version__} cannot run {self.path or 'the export'}: "
            f"{first_line(error)}. Upgrade onnxruntime, or export again."
        )


def load_onnx(path: Path) -> OnnxClassifier:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise AfieldError(f"Cannot read {path}: {error.strerror}.") from error
    return OnnxClassifier(content, path)


def _threads() -> int:
    """As PyTorch does, and onnxruntime does not, heed OMP_NUM_THREADS and the CPU affinity."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else default_threads()
