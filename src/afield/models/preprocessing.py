"""The input that a model in the transformers format expects, as its processor states it."""

from typing import Any

from timm.data import (
    IMAGENET_INCEPTION_MEAN,
    IMAGENET_INCEPTION_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)

from afield.errors import AfieldError
from afield.models.repository import Repository

# By the start of a model_type: what its makers use, where that is not ImageNet's.
_USUAL = {
    "clip": {"mean": OPENAI_CLIP_MEAN, "std": OPENAI_CLIP_STD},
    "aimv2": {"mean": OPENAI_CLIP_MEAN, "std": OPENAI_CLIP_STD},
    "siglip": {"mean": IMAGENET_INCEPTION_MEAN, "std": IMAGENET_INCEPTION_STD},
    "beit": {"mean": IMAGENET_INCEPTION_MEAN, "std": IMAGENET_INCEPTION_STD},
}


def read_processor(repository: Repository) -> dict[str, Any]:
    """The image processor's settings. transformers 5 nests them in the whole processor's file."""
    if processor := repository.read_json("preprocessor_config.json"):
        return processor
    nested = (repository.read_json("processor_config.json") or {}).get("image_processor")
    return nested if isinstance(nested, dict) else {}


def stated_input(config: dict[str, Any], processor: dict[str, Any], origin: str) -> dict[str, Any]:
    """The image size, and the mean and std if the processor has them."""
    size = processor.get("crop_size") or processor.get("size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    size = size or config.get("vision_config", config).get("image_size", 224)
    found = {"image_size": max(size) if isinstance(size, list | tuple) else size}
    if processor.get("do_normalize") is False:
        return found | {"mean": (0.0,) * 3, "std": (1.0,) * 3}
    for name in ("mean", "std"):
        if (value := processor.get(f"image_{name}")) is not None:
            found[name] = per_channel(value, name, origin)
    return found


def usual_normalization(model_type: str) -> dict[str, Any]:
    """A guess at the mean and std; empty where it is ImageNet's."""
    return next((each for kind, each in _USUAL.items() if model_type.startswith(kind)), {})


def per_channel(value: Any, name: str, origin: str) -> tuple[float, ...]:
    """Three numbers, from a file's one or three."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    numbers = all(isinstance(each, int | float) for each in values)
    if not numbers or len(values) not in (1, 3) or (name == "std" and min(values) <= 0):
        raise AfieldError(f"{origin} states a {name} of {value}, which suits no RGB image.")
    return values * (3 // len(values))
