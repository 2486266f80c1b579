"""What a model's logits mean: probabilities, decisions, the loss and the scores. NumPy alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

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
    multi_label: ClassVar[bool] = False

    @staticmethod
    def of(labels: np.ndarray) -> "Target":
        """The target that reads logits as they are, for labels of this shape."""
        return MultiLabelTarget() if labels.ndim == 2 else Target()

    def present(self, logits: np.ndarray) -> np.ndarray | None:
        """Which labels each image is given, if it may have any number."""
        return None

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """One number for each image, to stratify by."""
        return labels

    def as_classes(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logits and labels of each choice among classes that these images pose."""
        return logits, labels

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


@dataclass(frozen=True)
class MultiLabelTarget(Target):
    """Any number of labels for each image: a sigmoid and a threshold for each label.

    Labels are images × classes: 1, 0, or −1 where that is not known, which counts for nothing.
    `decide` gives the likeliest label, preferring those that reach their thresholds.
    """

    thresholds: Sequence[float] | float = 0.5
    multi_label: ClassVar[bool] = True

    def log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return -np.logaddexp(0, -np.asarray(logits, np.float64) / self.temperature)

    def present(self, logits: np.ndarray) -> np.ndarray:
        return self.probabilities(logits) >= np.asarray(self.thresholds)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Each image's rarest label, counted from 1, or 0 if it has none."""
        given = labels == 1
        return (np.where(given, given.sum(axis=0), np.inf).argmin(axis=1) + 1) * given.any(axis=1)

    def as_classes(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known = labels >= 0
        return np.c_[np.zeros(known.sum()), logits[known]], labels[known].astype(np.int64)

    def decide(self, logits: np.ndarray) -> Decisions:
        ranks = self.probabilities(logits) + self.present(logits)
        return Decisions(ranks.argmax(axis=-1), np.zeros(len(logits), bool))

    def correct(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Whether all of an image's known labels are right."""
        return ((self.present(logits) == labels) | (labels < 0)).all(axis=1)

    def loss(self, logits: np.ndarray, labels: np.ndarray) -> float:
        """The mean binary cross-entropy of the known labels."""
        pairs, truth = self.as_classes(logits, labels)
        return Target(temperature=self.temperature).loss(pairs, truth) if len(truth) else 0.0

    def recalls(self, logits: np.ndarray, labels: np.ndarray) -> dict[int, float]:
        """Of each label's absence, at twice its index, and of its presence, at one more."""
        known = labels >= 0
        sides = 2 * known.nonzero()[1] + labels[known]
        hits, sizes = (
            np.bincount(sides, (self.present(logits) == labels)[known]),
            np.bincount(sides),
        )
        return {side: float(hits[side] / sizes[side]) for side in sizes.nonzero()[0].tolist()}
