"""The decision rule that `afield calibrate` stores in a model. It needs NumPy alone."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from afield.targets import Decisions


@dataclass(frozen=True)
class DecisionRule:
    """From probabilities to a prediction. A rule with no thresholds takes the likeliest class.

    A class with a threshold is predicted when its probability reaches it. If none does, the
    prediction is the likeliest class that has no threshold. An image is marked for review if that
    leaves several classes or none, or if its class's probability is below `min_confidence`.

    Attributes:
        thresholds: By class name.
        about: What the rule guarantees, and whether of images or of groups.
        max_novelty: Above it, an image is `unknown`. It keeps its label, and is marked for review.
    """

    thresholds: Mapping[str, float] = field(default_factory=dict)
    min_confidence: float = 0.0
    about: Mapping[str, Any] = field(default_factory=dict)
    max_novelty: float | None = None

    @property
    def can_review(self) -> bool:
        """Whether it can mark an image for review."""
        return self.min_confidence > 0 or len(self.thresholds) > 1 or self.max_novelty is not None

    def apply(self, probabilities: np.ndarray, classes: Sequence[str]) -> Decisions:
        """Decide on each row of `probabilities`, whose columns are `classes`."""
        limits = np.array([self.thresholds.get(name, np.inf) for name in classes])
        reached, free = probabilities >= limits, np.isinf(limits)
        # Probabilities are at most 1, so they only break ties within these three ranks.
        labels = (probabilities.astype(np.float64) + 4 * reached + 2 * free).argmax(axis=1)
        count = reached.sum(axis=1)
        undecided = (count > 1) | ((count == 0) & ~free.any())
        confidence = probabilities[np.arange(len(labels)), labels]
        return Decisions(labels, undecided | (confidence < self.min_confidence))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "DecisionRule":
        thresholds = {name: float(value) for name, value in document["thresholds"].items()}
        least, about = float(document["min_confidence"]), dict(document["about"])
        return cls(thresholds, least, about, document.get("max_novelty"))
