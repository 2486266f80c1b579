"""A backbone described as plain data, enough to rebuild it offline."""

from dataclasses import dataclass, field
from typing import Any

from afield.config.sizes import ImageSize

OWN_MODULE = "module"  # The family of a module that the user has built.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Architecture:
    """A family from `families.BUILDERS` and the JSON values that its builder takes."""

    family: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BackboneSpec:
    """The architecture, its input, and where its first weights came from.

    `pool` is "native" (the network's own feature), "token+mean" (that and the mean patch token),
    or "token+native" (the class token and that, for a network whose own feature is the mean).
    A zero-shot model's is "unit": the network's own feature, scaled to a length of 1.
    """

    name: str
    architecture: Architecture
    image_size: ImageSize = 224
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    pool: str = "native"
    pretraining: str = "none"
    coreset: int = 0  # The number of patch features that an anomaly detector stores.

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "BackboneSpec":
        inputs: dict[str, Any] = {name: tuple(document[name]) for name in ("mean", "std")}
        inputs["architecture"] = Architecture(**document["architecture"])
        return cls(**document | inputs)
