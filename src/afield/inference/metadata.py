"""What a model knows beside its weights. model.safetensors and ONNX files store it alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from afield.data.images.preprocess import Preprocessing
from afield.inference.novelty import FeatureStatistics

# Stored arrays are named below this prefix, which no module's weights have.
ARRAYS_PREFIX = "_reference."


@dataclass(frozen=True)
class ModelMetadata:
    """What a model file says beside its architecture.

    Attributes:
        temperature: What the logits are divided by.
        reference: The statistics of the sources' features.
        logit_shift: What `adapt` has taken from the head's bias, if the model is adapted.
    """

    classes: tuple[str, ...]
    sources: tuple[str, ...]
    intensity: str
    temperature: float = 1.0
    reference: FeatureStatistics | None = None
    logit_shift: tuple[float, ...] | None = None

    def preprocessing(self, image_size: int) -> Preprocessing:
        return Preprocessing(image_size, self.intensity)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "reference"}

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The parts that are too large for JSON."""
        return {} if self.reference is None else self.reference.to_arrays()

    @classmethod
    def from_stored(
        cls, document: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> "ModelMetadata":
        """The inverse of `to_json` and `to_arrays`. Older files lack the newer keys."""
        shift = document["logit_shift"]
        return cls(
            tuple(document["classes"]),
            tuple(document["sources"]),
            document["intensity"],
            document["temperature"],
            FeatureStatistics.from_arrays(arrays) if arrays else None,
            shift and tuple(shift),
        )
