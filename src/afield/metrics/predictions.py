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
        present: For multi-label images, the labels that the model's thresholds give each.
        unknown: Whether the model's rule takes it to be of no class, if the rule says.
    """

    indices: np.ndarray
    labels: np.ndarray
    logits: np.ndarray
    features: np.ndarray
    present: np.ndarray | None = None
    unknown: np.ndarray | None = None

    @classmethod
    def join(cls, parts: Iterable["Predictions"]) -> "Predictions":
        columns = [part._columns for part in parts]
        return cls(**{name: np.concatenate([x[name] for x in columns]) for name in columns[0]})

    def take(self, rows: np.ndarray) -> "Predictions":
        return Predictions(**{name: column[rows] for name, column in self._columns.items()})

    def under(self, target: Target) -> "Predictions":
        """With a model's temperature and thresholds applied."""
        logits, present = self.logits / target.temperature, target.present(self.logits)
        return replace(self, logits=logits, present=present)

    @property
    def target(self) -> Target:
        return Target.of(self.labels)

    @property
    def probabilities(self) -> np.ndarray:
        return self.target.probabilities(self.logits)

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.target.predict(self.logits)

    @cached_property
    def confidence(self) -> np.ndarray:
        """The probability that the prediction is right, for several labels as if independent."""
        if self.present is None:
            return self.target.confidence(self.logits)
        each = np.where(self.present, self.probabilities, 1 - self.probabilities)
        return each.prod(axis=1, where=self.labels >= 0)

    @property
    def correct(self) -> np.ndarray:
        if self.present is None:
            return self.target.correct(self.logits, self.labels)
        return ((self.present == self.labels) | (self.labels < 0)).all(axis=1)

    @property
    def _columns(self) -> dict[str, np.ndarray]:
        return {f.name: x for f in fields(self) if (x := getattr(self, f.name)) is not None}


def accuracy(predictions: Predictions) -> float:
    return float(np.mean(predictions.correct))


def balanced_accuracy(predictions: Predictions) -> float:
    return predictions.target.balanced_accuracy(predictions.logits, predictions.labels)


def log_loss(predictions: Predictions) -> float:
    """The mean cross-entropy. An image of a class that the model lacks adds nothing."""
    return predictions.target.loss(predictions.logits, predictions.labels)


def calibration_error(predictions: Predictions) -> float:
    """The expected calibration error (ECE), over ten bins of confidence."""
    return binned_error(reliability(predictions.confidence, predictions.correct))
