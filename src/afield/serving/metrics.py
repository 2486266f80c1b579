"""What a server records: Prometheus metrics, and the verdict of `assess` on its last images."""

import collections
import math
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from starlette.exceptions import HTTPException

from afield.inference.metadata import ModelMetadata
from afield.inference.prediction import Prediction
from afield.inference.predictor import Predictor
from afield.inference.shift_test import compare_batch
from afield.serving.schemas import PREDICT_RESPONSES

_WINDOW, _LEAST = 256, 10


class RecentTraffic:
    """Features and labels of the last distinct images. No pixels are kept.

    One image sent over and over, as a monitor's probe is, would otherwise look like a new site.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        self._metadata, self._lock = metadata, threading.Lock()
        self._seen: dict[int, tuple[np.ndarray, str]] = {}
        self._summary: dict[str, Any] | None = None

    def add(self, pixels: np.ndarray, features: np.ndarray, label: str) -> None:
        key = zlib.crc32(pixels.tobytes())
        with self._lock:
            self._seen.pop(key, None)
            self._seen[key], self._summary = (features.copy(), label), None
            if len(self._seen) > _WINDOW:
                del self._seen[next(iter(self._seen))]

    def summary(self) -> dict[str, Any]:
        """`images`, their `labels`, and a `verdict`, which is None while they are too few."""
        with self._lock:
            if self._summary is None:
                self._summary = self._summarise()
            return self._summary

    def _summarise(self) -> dict[str, Any]:
        labels = collections.Counter(label for _, label in self._seen.values())
        summary = {"images": len(self._seen), "labels": dict(labels), "verdict": None}
        if self._metadata.reference is None or len(self._seen) < _LEAST:
            return summary
        features = np.stack([row for row, _ in self._seen.values()])
        return summary | asdict(
            compare_batch(features, self._metadata.reference, len(self._metadata.sources))
        )


class Metrics:
    """They have a registry of their own, so that a process can hold several servers."""

    def __init__(self, traffic: RecentTraffic, model: Predictor) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict = {"namespace": "afield", "registry": self.registry}
        about = {"model_id": model.model_id, "precision": model.precision}
        Info("model", "The model that is being served.", **own).info(about)
        self._requests = Counter("requests", "Requests to /predict.", ["status"], **own)
        self._seconds = Histogram("request_seconds", "Duration of successful requests.", **own)
        self._labels = Counter("predictions", "Images labelled.", ["label"], **own)
        self._reviews = Counter("reviews", "Images marked for review.", **own)
        # A series that starts at 0 lets Prometheus's increase() see its first event.
        for status in (*PREDICT_RESPONSES, 500):
            self._requests.labels(status)
        for name in model.classes:
            self._labels.labels(_valid(name))
        sizes = (1, 2, 4, 8, 16, 32)
        self._batches = Histogram("batch_size", "Images scored together.", buckets=sizes, **own)
        self.in_flight = Gauge("requests_in_flight", "Requests that are under way.", **own)

        def shifted() -> float:
            return {"shifted": 1, "familiar": 0}.get(traffic.summary()["verdict"], math.nan)

        def novel() -> float:
            return traffic.summary().get("novel", math.nan)

        Gauge("shifted", "1 if recent images are unlike the sources.", **own).set_function(shifted)
        Gauge("novel_share", "Recent images with novelty above 1.", **own).set_function(novel)

    @contextmanager
    def request(self) -> Iterator[None]:
        """Count the request that the block handles."""
        began, status = time.monotonic(), 500
        try:
            yield
        except HTTPException as error:
            status = error.status_code
            raise
        else:
            status = 200
            self._seconds.observe(time.monotonic() - began)
        finally:
            self._requests.labels(status).inc()

    def batch(self, predictions: Sequence[Prediction]) -> None:
        self._batches.observe(len(predictions))
        for each in predictions:
            for label in [each.label] if each.labels is None else each.labels:
                self._labels.labels(_valid(label)).inc()
            self._reviews.inc(each.review)


def _valid(label: str) -> str:
    return label.encode("utf-8", "backslashreplace").decode()
