"""The verdict of `assess` on the images that a server saw last."""

import threading
import zlib
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from afield.inference.metadata import ModelMetadata
from afield.inference.shift_test import compare_batch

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
        labels = Counter(label for _, label in self._seen.values())
        summary = {"images": len(self._seen), "labels": dict(labels), "verdict": None}
        if self._metadata.reference is None or len(self._seen) < _LEAST:
            return summary
        features = np.stack([row for row, _ in self._seen.values()])
        return summary | asdict(
            compare_batch(features, self._metadata.reference, len(self._metadata.sources))
        )
