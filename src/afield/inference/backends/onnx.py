"""An exported model in onnxruntime. Nothing here imports torch."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import onnxruntime

from afield.config.sizes import area
from afield.data.loading.threads import default_threads
from afield.errors import AfieldError, first_line
from afield.files import atomic_path
from afield.heads import Head
from afield.inference.cache import FeatureCache, cache_limit
from afield.inference.locate import ONNX_NAME
from afield.inference.metadata import ModelMetadata
from afield.inference.onnx_file import identify, parse, serialize
from afield.inference.onnx_fixed import is_fixed_size
from afield.inference.predictor import Batches, Predictor, Tag

_PIXELS_PER_THREAD = 224**2  # Of a batch. With more, its tensors leave the caches.


class OnnxClassifier(Predictor):
    """An ONNX file from `afield.export`, as `afield.load` returns it. It runs on the CPU."""

    file_name = ONNX_NAME

    def __init__(self, content: bytes, path: Path | None = None, threads: int = 0) -> None:
        self._model, self._about, self._head = parse(content, path)
        metadata, image_size, num_features, self.precision = self._about
        super().__init__(metadata, image_size, num_features, path)
        self._threads, self.fixed_size = threads or _threads(), is_fixed_size(self._model)

    @property
    def head(self) -> Head | None:
        return self._head

    def save(self, path: Path) -> None:
        model_id = self.model_id if self.metadata is self._about.metadata else None
        about = self._about._replace(metadata=self.metadata)
        with atomic_path(path) as partial:
            partial.write_bytes(serialize(self._model, about, model_id=model_id))

    def _with(self, metadata: ModelMetadata, head: Head | None) -> Self:
        return type(self)(serialize(self._model, self._about._replace(metadata=metadata), head))

    def _digest(self) -> str:
        return identify(self._model)

    def extract(
        self, batches: Batches[Tag], *, features: bool = True, cached: bool = False
    ) -> Iterator[tuple[Tag, np.ndarray, np.ndarray]]:
        # Only tiles are cached. A slide takes long, and its batches are the same each time.
        limit = cache_limit() if cached and self.metadata.pooling else 0
        for tag, pixels in batches:
            if not len(pixels):
                yield tag, np.zeros((0, 0)), np.zeros((0, 0))
            elif limit:
                logits, rows = self._through_cache(pixels, limit)
                yield tag, logits, rows
            else:
                logits, rows = self.run(["logits", "features"], pixels)
                yield tag, logits, rows

    def _through_cache(self, pixels: Sequence[np.ndarray], limit: int) -> list[np.ndarray]:
        runtime = f"{self.model_id} onnxruntime {onnxruntime.__version__} {self._threads}"
        cache = FeatureCache(runtime, limit)
        key = cache.key(np.stack(pixels), len(pixels))
        if (rows := cache.get([key]).get(key)) is None:
            cache.put({key: (rows := np.hstack(self.run(["logits", "features"], pixels)))})
        return np.hsplit(rows.reshape(len(pixels), -1), [len(self.classes)])

    def scoring_order(self, count: int) -> tuple[Sequence[int], int]:
        size = round(self._threads * _PIXELS_PER_THREAD / area(self.preprocessing.size))
        return range(count), min(32, max(size, self._threads))

    def run(self, outputs: Sequence[str], images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The named outputs of the graph, for RGB images of any one size that it takes."""
        session = self.session
        try:
            if not self.fixed_size:
                return session.run(outputs, {session.get_inputs()[0].name: np.stack(images)})
            planes = (each.transpose(2, 0, 1)[None].astype(np.float32) for each in images)
            rows = [session.run(outputs, {"image": each}) for each in planes]
            return [np.concatenate(each) for each in zip(*rows, strict=True)]
        except Exception as error:  # onnxruntime's errors share no base class.
            raise self._cannot_run(error) from error

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        """It is started on first use, since a derived model may only be saved."""
        content = self._model.SerializeToString()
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
