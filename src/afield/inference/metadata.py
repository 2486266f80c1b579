"""What a model knows beside its weights. model.safetensors and ONNX files store it alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from afield.data.images.preprocess import Preprocessing
from afield.inference.novelty import FeatureStatistics
from afield.metrics.decision import DecisionRule

_ARRAYS = ("reference", "source_head", "source_reference")
_SOURCE = "source."


@dataclass(frozen=True)
class ModelMetadata:
    """What a model file says beside its architecture.

    Attributes:
        temperature: What the logits are divided by.
        reference: The statistics of the sources' features.
        logit_shift: What `adapt` has taken from the head's bias, if the model is adapted.
        rule: The decision rule that `calibrate` chose. Without one, the likeliest class wins.
        appearance: Quantiles of the source images' brightness, colour, sharpness and size.
        adaptation: What `adapt` did.
        source_head: The head before `adapt`: classes × (width + 1), with the bias last.
        source_reference: The `reference` before `adapt` replaced it with the new site's.
        class_mix: Each class's share of the source images.
        channels: The channels of an image that it takes, if `data.channels` chose them.
    """

    classes: tuple[str, ...]
    sources: tuple[str, ...]
    intensity: str
    temperature: float = 1.0
    reference: FeatureStatistics | None = None
    logit_shift: tuple[float, ...] | None = None
    rule: DecisionRule | None = None
    appearance: dict[str, Any] | None = None
    adaptation: dict[str, Any] | None = None
    source_head: np.ndarray | None = None
    channels: tuple[int, ...] = ()
    source_reference: FeatureStatistics | None = None
    class_mix: tuple[float, ...] | None = None

    @property
    def adapted(self) -> bool:
        return self.logit_shift is not None or self.adaptation is not None

    @property
    def format_version(self) -> int:
        """The oldest format that holds it, so that no reader ignores a part that matters."""
        return 1 if self.rule is None and self.source_head is None and not self.channels else 2

    def preprocessing(self, image_size: int) -> Preprocessing:
        return Preprocessing(image_size, self.intensity, self.channels)

    def to_json(self) -> dict[str, Any]:
        document = vars(self) | {"rule": self.rule and self.rule.to_json()}
        return {name: value for name, value in document.items() if name not in _ARRAYS}

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The parts that are too large for JSON."""
        arrays = {} if self.reference is None else self.reference.to_arrays()
        if self.source_head is not None:
            arrays["source_head"] = np.ascontiguousarray(self.source_head, np.float32)
        if self.source_reference is not None:
            arrays |= {_SOURCE + key: x for key, x in self.source_reference.to_arrays().items()}
        return arrays

    @classmethod
    def from_stored(
        cls, document: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> "ModelMetadata":
        """The inverse of `to_json` and `to_arrays`. Older files lack the newer keys."""
        shift, rule = document["logit_shift"], document.get("rule")
        source = {k.removeprefix(_SOURCE): x for k, x in arrays.items() if k.startswith(_SOURCE)}
        return cls(
            tuple(document["classes"]),
            tuple(document["sources"]),
            document["intensity"],
            document["temperature"],
            FeatureStatistics.from_arrays(arrays) if "usual_distance" in arrays else None,
            shift and tuple(shift),
            rule and DecisionRule.from_json(rule),
            document.get("appearance"),
            document.get("adaptation"),
            arrays.get("source_head"),
            channels=tuple(document.get("channels", ())),
            source_reference=FeatureStatistics.from_arrays(source) if source else None,
            class_mix=tuple(document.get("class_mix") or ()) or None,
        )
