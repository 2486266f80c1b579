"""A server's Prometheus metrics."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from starlette.exceptions import HTTPException

from afield.inference.prediction import Prediction
from afield.inference.predictor import Predictor
from afield.serving.schemas import PREDICT_RESPONSES
from afield.serving.traffic import RecentTraffic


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
            self._labels.labels(_valid(each.label)).inc()
            self._reviews.inc(each.review)


def _valid(label: str) -> str:
    return label.encode("utf-8", "backslashreplace").decode()
