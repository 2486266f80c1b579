"""model.safetensors: the weights, and in its metadata all that is needed to use them."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from afield.config.options import build_section
from afield.errors import AfieldError, first_line, listing, require_known_format
from afield.files import PathLike, atomic_path
from afield.inference.locate import find_model_file, is_onnx
from afield.inference.metadata import ModelMetadata
from afield.methods.built_in import BUILT_IN
from afield.methods.contract import Method, Task
from afield.methods.registry import built_in_method, built_in_name, find_method
from afield.models.classifier import ClassifierModule
from afield.models.create import rebuild_backbone
from afield.models.spec import BackboneSpec
from afield.storage.migrations.model import FORMAT_VERSION, migrate_model
from afield.version import __version__

# One entry, because safetensors writes several in an order that changes from run to run.
_METADATA_KEY = "afield"
_ARRAYS = "_reference."  # Starts the names of the metadata's arrays.


def save_model(path: Path, model: ClassifierModule, metadata: ModelMetadata) -> None:
    """Store what inference needs. A plain model is stored as its backbone and head alone."""
    description, tensors = describe_model(model, metadata)
    with atomic_path(path) as partial:
        partial.write_bytes(
            safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(description)})
        )


def describe_model(
    model: ClassifierModule, metadata: ModelMetadata
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The content of the model's file."""
    own_way = None
    if isinstance(model, Method) and not model.is_plain():
        own_way = {
            "name": built_in_name(type(model)),
            "class": type(model).__name__,
            "settings": asdict(model.settings),
            "task": asdict(model.task) | {"num_classes": len(metadata.classes)},
        }
    tensors = {
        name: tensor.to("cpu", copy=True).contiguous()
        for name, tensor in _inference_tensors(model).items()
    }
    tensors |= {_ARRAYS + name: torch.tensor(each) for name, each in metadata.to_arrays().items()}
    description = {
        "format_version": FORMAT_VERSION,
        "afield_version": __version__,
        **metadata.to_json(),
        "backbone": asdict(model.backbone.spec),
        "method": own_way,
    }
    description["sha256"] = checksum(json.loads(json.dumps(description)), tensors)
    return description, tensors


def load_model(
    location: PathLike,
    backbone: nn.Module | None = None,
    method: str | type[Method] | None = None,
) -> tuple[ClassifierModule, ModelMetadata]:
    """Read a model file, or a run's. Nothing that the file names is imported or downloaded."""
    return read_model(find_model_file(location), backbone, method)[:2]


def read_model(
    path: Path, backbone: nn.Module | None, method: str | type[Method] | None
) -> tuple[ClassifierModule, ModelMetadata, str]:
    """The model, its metadata and the file's checksum."""
    if is_onnx(path):
        raise AfieldError(f"This needs a run, not an ONNX file. Name the run that {path} is from.")
    description, tensors, digest = _read(path)
    try:
        stored = [name for name in tensors if name.startswith(_ARRAYS)]
        arrays = {name.removeprefix(_ARRAYS): tensors.pop(name).numpy() for name in stored}
        if {"head.weight", "head.bias"} <= tensors.keys():
            arrays["head"] = np.c_[tensors["head.weight"].numpy(), tensors["head.bias"].numpy()]
        migrate_model(path, description["format_version"], description, arrays)
        metadata = ModelMetadata.from_stored(description, arrays)
        with torch.random.fork_rng(devices=[]):
            model = _rebuild(description, len(metadata.classes), backbone, method)
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(path, f"its description makes no sense: {first_line(error)}") from error
    wanted = _inference_tensors(model)
    misfits = [
        name
        for name in sorted(wanted.keys() | tensors.keys())
        if name not in wanted or name not in tensors or wanted[name].shape != tensors[name].shape
    ]
    if misfits:
        raise AfieldError(
            f"{path} does not fit the model built for it, in {listing(misfits, 5)}. If it was "
            "trained with your own module or method, pass the same one."
        )
    model.load_state_dict(tensors, strict=False)
    return model.eval(), metadata, digest


def _rebuild(
    description: dict[str, Any],
    num_classes: int,
    module: nn.Module | None,
    method: str | type[Method] | None,
) -> ClassifierModule:
    backbone = rebuild_backbone(BackboneSpec.from_json(description["backbone"]), module)
    if (stored := description["method"]) is None:
        return ClassifierModule(backbone, num_classes)
    if stored["name"] in BUILT_IN:
        kind = built_in_method(stored["name"])
    elif method is not None:
        kind = find_method(method)
    else:
        raise AfieldError(
            f"This model predicts through its own method, {stored['class']}, and a model file "
            f"brings no code. Pass it again: --method FILE.py:{stored['class']}, or "
            "afield.load(RUN, method=...)."
        )
    settings = build_section(kind.Settings, "method", stored["settings"])
    return kind(backbone, Task(**stored["task"]), settings)


def _inference_tensors(model: ClassifierModule) -> dict[str, Tensor]:
    tensors = model.state_dict()
    parts = {"backbone", "head"}
    if isinstance(model, Method) and not model.is_plain():
        parts = {name.partition(".")[0] for name in tensors} - set(model.training_only)
    return {name: each for name, each in tensors.items() if name.partition(".")[0] in parts}


def is_model_file(path: Path) -> bool:
    """Whether `path` is afield's, and not just any weights."""
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
        return _METADATA_KEY in (file.metadata() or {})
    return False


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor], str]:
    try:
        with safetensors.safe_open(path, "np") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
        if text is None:
            raise AfieldError(
                f"{path} holds weights but is not an afield model. To train from it, "
                "pass it as --weights."
            )
        description = json.loads(text)
        require_known_format(path, description["format_version"], FORMAT_VERSION)
        # From a copy: `get_tensor` maps the file, which may change under a loaded model, and it
        # turns Ctrl-C into a ValueError.
        tensors = safetensors.torch.load(path.read_bytes())
    except OSError as error:
        raise AfieldError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from error
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise _damaged(path, first_line(error)) from error
    if description.pop("sha256", None) != (digest := checksum(description, tensors)):
        raise _damaged(path, "its checksum does not match")
    return description, tensors, digest


def checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _damaged(path: Path, cause: str) -> AfieldError:
    return AfieldError(
        f"The model file {path} is damaged or is no model file ({cause}). "
        "Copy it again from where it came, or train again with --overwrite."
    )
