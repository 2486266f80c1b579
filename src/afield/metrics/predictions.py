"""A model's predictions for labelled images, and the scores that are functions of them."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from afield.metrics.calibration import binned_error, reliability
from afield.targets import Target


@dataclass(frozen=True, eq=False)
class Predictions:
    """A row for each image.

    Attributes:
        indices: Its place in the catalogue.
        labels: Its class. That is −1 if the model lacks the class, so it always counts as wrong.
        logits: One for each of the model's classes.
        features: No columns, unless they were asked for.
    """

    indices: np.ndarray
    labels: np.ndarray
    logits: np.ndarray
    features: np.ndarray

    @classmethod
    def join(cls, parts: Iterable["Predictions"]) -> "Predictions":
        return cls(*map(np.concatenate, zip(*(part._columns for part in parts), strict=True)))

    def take(self, rows: np.ndarray) -> "Predictions":
        return Predictions(*(column[rows] for column in self._columns))

    def with_temperature(self, temperature: float) -> "Predictions":
        return replace(self, logits=self.logits / temperature)

    @property
    def probabilities(self) -> np.ndarray:
        return Target().probabilities(self.logits)

    @cached_property
    def predicted(self) -> np.ndarray:
        return Target().predict(self.logits)

    @cached_property
    def confidence(self) -> np.ndarray:
        return Target().confidence(self.logits)

    @property
    def correct(self) -> np.ndarray:
        return self.labels == self.predicted

    @property
    def _columns(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]


def accuracy(predictions: Predictions) -> float:
    return float(np.mean(predictions.correct))


def balanced_accuracy(predictions: Predictions) -> float:
    return Target().balanced_accuracy(predictions.logits, predictions.labels)


def log_loss(predictions: Predictions) -> float:
    """The mean cross-entropy. An image of a class that the model lacks adds nothing."""
    return Target().loss(predictions.logits, predictions.labels)


def calibration_error(predictions: Predictions) -> float:
    """The expected calibration error (ECE), over ten bins of confidence."""
    return binned_error(reliability(predictions.confidence, predictions.correct))
