"""A backbone described as plain data, enough to rebuild it offline."""

from dataclasses import dataclass, field
from typing import Any

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Architecture:
    """A family from `families.BUILDERS` and the JSON values that its builder takes."""

    family: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BackboneSpec:
    """The architecture, its input, and where its first weights came from."""

    name: str
    architecture: Architecture
    image_size: int = 224
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    pool: str = "native"
    pretraining: str = "none"

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "BackboneSpec":
        return cls(
            name=document["name"],
            architecture=Architecture(**document["architecture"]),
            image_size=document["image_size"],
            mean=tuple(document["mean"]),
            std=tuple(document["std"]),
            pool=document["pool"],
            pretraining=document["pretraining"],
        )
