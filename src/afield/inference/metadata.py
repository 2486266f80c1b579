"""What a model knows beside its weights. model.safetensors and ONNX files store it alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from afield.config.sizes import ImageSize
from afield.data.images.preprocess import Preprocessing
from afield.data.similarity.seen import SeenImages
from afield.inference.novelty import FeatureStatistics
from afield.inference.pooling import TilePooling
from afield.inference.site_classes import SiteClasses
from afield.metrics.decision import DecisionRule
from afield.targets import MultiLabelTarget, Target

_ARRAYS = ("reference", "source_head", "source_reference", "seen", "site_classes", "pooling")
_SOURCE, _SITE = "source.", "site."
ANOMALY = "anomaly"  # An anomaly detector's class for whatever is not good.


def anomaly_labels(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """To a detector, an image of a class that it lacks is an anomaly."""
    return np.where(labels < 0, classes.index(ANOMALY), labels)


@dataclass(frozen=True)
class ModelMetadata:
    """What a model file says beside its architecture.

    Attributes:
        temperature: What the logits are divided by.
        reference: The statistics of the sources' features.
        rule: The decision rule that `calibrate` chose. Without one, the likeliest class wins.
        appearance: Quantiles of the source images' brightness, colour, sharpness and size.
        adaptation: What `adapt` did.
        source_head: The head before `adapt`: classes × (width + 1), with the bias last.
        source_reference: The `reference` before `adapt` replaced it with the new site's.
        class_prior: Each class's fraction of the source images.
        channels: The channels of an image that it takes, if `data.channels` chose them.
        parent: The `model_id` of the model that this one was derived from.
        seen: The images and groups that it was trained, adapted or calibrated on.
        thresholds: Of a multi-label model, the probability from which each label is given, unless
            its `rule` has another. None for a model that predicts one class.
        site_classes: The classes as they were labelled at a site. Novelty is measured from them.
        pooling: Of a tiled model, how it cuts an image and which tiles decide.
    """

    classes: tuple[str, ...]
    sources: tuple[str, ...]
    intensity: str
    temperature: float = 1.0
    reference: FeatureStatistics | None = None
    rule: DecisionRule | None = None
    appearance: dict[str, Any] | None = None
    adaptation: dict[str, Any] | None = None
    source_head: np.ndarray | None = None
    channels: tuple[int, ...] = ()
    source_reference: FeatureStatistics | None = None
    class_prior: tuple[float, ...] | None = None
    parent: str | None = None
    seen: SeenImages = field(default_factory=SeenImages)
    thresholds: tuple[float, ...] | None = None
    site_classes: SiteClasses | None = None
    pooling: TilePooling | None = None

    @property
    def target(self) -> Target:
        if self.thresholds is None:
            return Target(self.classes, self.temperature, self.rule)
        limits = dict(zip(self.classes, self.thresholds, strict=True))
        limits |= self.rule.thresholds if self.rule else {}
        return MultiLabelTarget(self.classes, self.temperature, self.rule, [*limits.values()])

    @property
    def adapted(self) -> bool:
        return self.adaptation is not None

    @property
    def is_detector(self) -> bool:
        """Whether it is an anomaly detector, and has not been given classes of defects since."""
        return bool(self.reference and self.reference.ends_in_novelty) and ANOMALY in self.classes

    @property
    def marks_unknown(self) -> bool:
        return self.rule is not None and self.rule.max_novelty is not None

    def known(self, labels: np.ndarray) -> np.ndarray:
        """Which labels name one of its classes. A detector's "anomaly" is whatever it lacks."""
        catch_all = self.classes.index(ANOMALY) if self.is_detector else -1
        return (labels >= 0) & (labels != catch_all)

    def novelty(self, features: np.ndarray) -> np.ndarray | None:
        statistics = self.site_classes or self.reference
        return None if statistics is None else statistics.novelty(features)

    def unknown(self, features: np.ndarray) -> np.ndarray | None:
        """Which images its rule takes to be of no class. None if the rule does not say."""
        if self.rule is None or self.rule.max_novelty is None:
            return None
        return ~(np.asarray(self.novelty(features)) <= self.rule.max_novelty)

    def preprocessing(self, image_size: ImageSize) -> Preprocessing:
        return Preprocessing(image_size, self.intensity, self.channels)

    def to_json(self) -> dict[str, Any]:
        document = vars(self) | {"rule": self.rule and self.rule.to_json()}
        tiled = {"pooling": self.pooling.to_json()} if self.pooling else {}
        return {name: value for name, value in document.items() if name not in _ARRAYS} | tiled

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The parts that are too large for JSON."""
        arrays = {} if self.reference is None else self.reference.to_arrays()
        if self.source_head is not None:
            arrays["source_head"] = np.ascontiguousarray(self.source_head, np.float32)
        if self.source_reference is not None:
            arrays |= {_SOURCE + key: x for key, x in self.source_reference.to_arrays().items()}
        if self.site_classes is not None:
            arrays |= {_SITE + key: x for key, x in self.site_classes.to_arrays().items()}
        if self.pooling is not None:
            arrays |= self.pooling.to_arrays()
        return arrays | self.seen.to_arrays()

    @classmethod
    def from_stored(
        cls, document: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> "ModelMetadata":
        """The inverse of `to_json` and `to_arrays`."""
        source, site = (
            {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
            for prefix in (_SOURCE, _SITE)
        )
        document = {"thresholds": None, **document}
        values = {x.name: document[x.name] for x in fields(cls) if x.name not in _ARRAYS}
        values = {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}
        values["rule"] = values["rule"] and DecisionRule.from_json(values["rule"])
        return cls(
            **values,
            reference=FeatureStatistics.from_arrays(arrays) if "usual_distance" in arrays else None,
            source_head=arrays.get("source_head"),
            source_reference=FeatureStatistics.from_arrays(source) if source else None,
            site_classes=SiteClasses.from_arrays(site) if site else None,
            pooling=document.get("pooling")
            and TilePooling.from_stored(document["pooling"], arrays),
            seen=SeenImages.from_arrays(arrays),
        )
