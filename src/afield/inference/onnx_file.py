"""The metadata of an exported ONNX file."""

import base64
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.numpy

from afield.errors import AfieldError, first_line, require_known_format
from afield.inference.metadata import ModelMetadata
from afield.version import __version__

FORMAT_VERSION = 2


class Description(NamedTuple):
    """What an ONNX file says of itself. Version 1 has no features, and its size is in its graph."""

    card: ModelMetadata
    image_size: int | None = None
    num_features: int = 0
    precision: str = "float32"


def describe(card: ModelMetadata, image_size: int, num_features: int, int8: bool) -> dict[str, str]:
    """The file's `metadata_props`. The first few are for programs that do not have afield."""
    card = replace(card, source_head=None, source_reference=None)  # Only `adapt` needs them.
    return {
        "classes": json.dumps(card.classes),
        "format_version": str(FORMAT_VERSION),
        "afield_version": __version__,
        "intensity": card.intensity,
        "channels": json.dumps(card.channels),
        "adapted": json.dumps(card.adapted),
        "rule": json.dumps(card.rule and card.rule.to_json()),
        "precision": "int8" if int8 else "float32",
        "image_size": str(image_size),
        "num_features": str(num_features),
        "model": json.dumps(card.to_json()),
        "arrays": base64.b64encode(safetensors.numpy.save(card.to_arrays())).decode(),
    }


def read_description(path: Path | None, stored: Mapping[str, str]) -> Description:
    """The inverse of `describe`."""
    if "afield_version" not in stored:
        raise AfieldError(
            f"{path} was not written by afield, or has lost its metadata. "
            "Make it with `afield export RUN --output FILE.onnx`."
        )
    try:
        version = int(stored["format_version"])
        require_known_format(path, version, FORMAT_VERSION)
        if version == 1:
            classes, adapted = tuple(json.loads(stored["classes"])), json.loads(stored["adapted"])
            about: dict | None = {} if adapted else None
            return Description(ModelMetadata(classes, (), stored["intensity"], adaptation=about))
        arrays = safetensors.numpy.load(base64.b64decode(stored["arrays"]))
        card = ModelMetadata.from_stored(json.loads(stored["model"]), arrays)
        sizes = int(stored["image_size"]), int(stored["num_features"])
        return Description(card, *sizes, stored["precision"])
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from error


def damaged(path: Path | None, error: Exception) -> AfieldError:
    return AfieldError(
        f"{path} is damaged or is no ONNX file ({first_line(error)}). "
        "Copy it again from where it came, or export it again."
    )
