"""An ONNX file: a graph, and in its `metadata_props` all that afield knows of the model."""

import base64
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import safetensors
import safetensors.numpy
from google.protobuf.message import DecodeError

from afield.errors import AfieldError, first_line
from afield.heads import Head
from afield.inference.metadata import ModelMetadata
from afield.inference.onnx_outputs import read_head, write_outputs
from afield.inference.predictor import ID_LENGTH
from afield.storage.migrations.model import FORMAT_VERSION, migrate_model
from afield.storage.migrations.onnx import migrate_graph
from afield.version import __version__


class Description(NamedTuple):
    """What an ONNX file says of itself."""

    metadata: ModelMetadata
    image_size: int
    num_features: int
    precision: str


def serialize(
    body: onnx.ModelProto, about: Description, head: Head | None = None, model_id: str | None = None
) -> bytes:
    """The file for a graph that computes `features` and, unless a `head` is given, `logits`.

    Without a `model_id`, it gets one from its content.
    """
    model, metadata = onnx.ModelProto(), about.metadata
    model.CopyFrom(body)
    write_outputs(model, metadata, about.num_features, head)
    stored = {  # All but the last two are for programs that do not have afield.
        "classes": json.dumps(metadata.classes),
        "format_version": str(FORMAT_VERSION),
        "afield_version": __version__,
        "intensity": metadata.intensity,
        "channels": json.dumps(metadata.channels),
        "adapted": json.dumps(metadata.adapted),
        "rule": json.dumps(metadata.rule and metadata.rule.to_json()),
        "precision": about.precision,
        "image_size": str(about.image_size),
        "num_features": str(about.num_features),
        "model": json.dumps(metadata.to_json()),
        "arrays": base64.b64encode(safetensors.numpy.save(metadata.to_arrays())).decode(),
    }
    digest = _checksum(model.graph, stored)
    stored |= {"model_id": model_id or digest[:ID_LENGTH], "sha256": digest}
    onnx.helper.set_model_props(model, stored)
    return model.SerializeToString()


def parse(content: bytes, path: Path | None) -> tuple[onnx.ModelProto, Description, Head | None]:
    """The inverse of `serialize`."""
    try:
        model = onnx.load_from_string(content)
        if "afield_version" not in _properties(model):
            raise AfieldError(
                f"{path} was not written by afield, or has lost its metadata. "
                "Make it with `afield export RUN --output FILE.onnx`."
            )
        version = int(_properties(model)["format_version"])
        migrate_graph(path, version, model)
        stored, head = _properties(model), read_head(model.graph)
        document = json.loads(stored["model"])
        arrays = safetensors.numpy.load(base64.b64decode(stored["arrays"]))
        if head is not None:
            arrays["head"] = np.c_[head.weight, head.bias]
        migrate_model(path, version, document, arrays)
        sizes = int(stored["image_size"]), int(stored["num_features"])
        metadata = ModelMetadata.from_stored(document, arrays)
        return model, Description(metadata, *sizes, stored["precision"]), head
    except (DecodeError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise AfieldError(
            f"{path} is damaged or is no ONNX file ({first_line(error)}). "
            "Copy it again from where it came, or export it again."
        ) from error


def identify(model: onnx.ModelProto) -> str:
    """The stored id or, if another program has changed the file since, a hash of its content."""
    stored = _properties(model)
    digest = _checksum(model.graph, stored)
    return stored.get("model_id", digest) if stored.get("sha256") == digest else digest


def _properties(model: onnx.ModelProto) -> dict[str, str]:
    return {each.key: each.value for each in model.metadata_props}


def _checksum(graph: onnx.GraphProto, stored: dict[str, str]) -> str:
    digest = hashlib.sha256(graph.SerializeToString(deterministic=True))
    digest.update(f"{stored['model']}{stored['arrays']}".encode())
    return digest.hexdigest()
