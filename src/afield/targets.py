"""What a model's logits mean: probabilities, decisions, the loss and the scores. NumPy alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np


class Decisions(NamedTuple):
    """For each image, the index of its class, and whether a person should review it."""

    labels: np.ndarray
    review: np.ndarray


class Rule(Protocol):
    """A decision rule other than "the likeliest class"."""

    def apply(
        self, probabilities: np.ndarray, classes: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class Target:
    """One class for each image. `Target()` reads logits as they are; `model.target` as it does.

    Logits are images × classes, before the temperature. A label is an index into the classes, or
    −1 for a class that the model lacks, which always counts as wrong.
    """

    classes: Sequence[str] = ()
    temperature: float = 1.0
    rule: Rule | None = None

    def log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """In float64, because float32 would tie probabilities near 1."""
        scaled = np.asarray(logits, np.float64) / self.temperature
        with np.errstate(invalid="ignore"):  # A diverged model's NaN is the caller's to report.
            scaled = scaled - scaled.max(axis=-1, keepdims=True)
            return scaled - np.log(np.exp(scaled).sum(axis=-1, keepdims=True))

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(self.log_probabilities(logits))

    def decide(self, logits: np.ndarray) -> Decisions:
        if self.rule is None:
            return Decisions(np.argmax(logits, axis=-1), np.zeros(len(logits), bool))
        return Decisions(*self.rule.apply(self.probabilities(logits), self.classes))

    def predict(self, logits: np.ndarray) -> np.ndarray:
        """The index of each image's predicted class."""
        return self.decide(logits).labels

    def confidence(self, logits: np.ndarray) -> np.ndarray:
        """The probability of each image's predicted class."""
        return self.probabilities(logits)[np.arange(len(logits)), self.predict(logits)]

    def correct(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.predict(logits) == labels

    def loss(self, logits: np.ndarray, labels: np.ndarray) -> float:
        """The mean cross-entropy. An image of a class that the model lacks adds nothing."""
        own = self.log_probabilities(logits)[np.arange(len(labels)), labels]
        return float(np.where(labels < 0, 0, -own).mean())

    def accuracy(self, logits: np.ndarray, labels: np.ndarray) -> float:
        return float(self.correct(logits, labels).mean())

    def recalls(self, logits: np.ndarray, labels: np.ndarray) -> dict[int, float]:
        """The recall of each label that occurs."""
        present, rows = np.unique(labels, return_inverse=True)
        recalls = np.bincount(rows, self.correct(logits, labels)) / np.bincount(rows)
        return dict(zip(present.tolist(), recalls.tolist(), strict=True))

    def balanced_accuracy(self, logits: np.ndarray, labels: np.ndarray) -> float:
        return float(np.mean(list(self.recalls(logits, labels).values())))
