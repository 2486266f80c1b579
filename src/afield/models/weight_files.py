"""Reading tensors out of the files that people publish, without unpickling code."""

import argparse
import json
import pickle
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from afield.config.sizes import ImageSize, size_of
from afield.errors import AfieldError, first_line
from afield.runtime.memory import is_out_of_memory
from afield.storage.run_folder import MODEL_NAME, folder_kind
from afield.storage.site_folder import current_model

Weights = dict[str, Tensor]

_CONTAINER_ENTRIES = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
# Training scripts store their arguments and best score beside the weights. These are plain data.
_NUMPY_SCALAR: Any = np.float64(0).__reduce__()[0]
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    (_NUMPY_SCALAR, "numpy._core.multiarray.scalar"),
]


def weights_location(typed: str) -> Path:
    """The path that `--weights` names. A site or a cross-validation resolves to its model."""
    path = current_model(typed) or Path(typed).expanduser()
    return path / "final" if folder_kind(path) == "cross-validation" else path


def stored_classes(path: Path) -> list[str]:
    """The classes of afield's model in or at `path`; none for any other weights."""
    file = path / MODEL_NAME if path.is_dir() else path
    unreadable = OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError
    with suppress(*unreadable), safetensors.safe_open(file, "pt") as model:
        return json.loads(model.metadata()["afield"])["classes"]
    return []


def stored_size(path: Path) -> ImageSize | None:
    """The input size that afield's model, or a timm folder, at `path` states."""
    file = path / MODEL_NAME if path.is_dir() else path
    unreadable = OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError
    with suppress(*unreadable), safetensors.safe_open(file, "pt") as model:
        return json.loads(model.metadata()["afield"])["backbone"]["image_size"]
    with suppress(*unreadable):
        config = json.loads(file.with_name("config.json").read_bytes())
        _, height, width = config["pretrained_cfg"]["input_size"]
        return size_of(int(width), int(height))
    return None


def read_weights(path: Path) -> Weights:
    """The named tensors of a safetensors or PyTorch file, told apart by content."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise AfieldError(f"Cannot read the weights {path}: {error.strerror}.") from error
    try:
        content = safetensors.torch.load_file(path) if is_safetensors else _unpickle(path)
    except Exception as error:  # Both loaders raise all kinds of errors on foreign bytes.
        if is_out_of_memory(error):
            raise
        holds_code = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
        cause = (
            "it holds Python objects, and unpickling them could run code. Save the state dict alone"
            if holds_code
            else "it is damaged, or neither a safetensors nor a PyTorch file"
            + ("" if isinstance(error, pickle.UnpicklingError) else f" ({first_line(error)})")
        )
        raise AfieldError(f"Cannot read the weights {path}: {cause}.") from error
    return _unwrap(content, path)


def _unpickle(path: Path) -> Any:
    # An open file, because torch.load would otherwise go by the name's extension.
    with torch.serialization.safe_globals(_PLAIN_DATA), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _unwrap(content: Any, path: Path) -> Weights:
    if isinstance(content, Mapping):
        entries = (content.get(entry) for entry in _CONTAINER_ENTRIES)
        content = next((entry for entry in entries if isinstance(entry, Mapping)), content)
    items = content.items() if isinstance(content, Mapping) else ()
    weights = {str(key): value for key, value in items if isinstance(value, Tensor)}
    if not weights:
        raise AfieldError(
            f"{path} holds no named tensors, at its top level or under "
            f"{', '.join(_CONTAINER_ENTRIES)}. Save the model's state dict."
        )
    for prefix in _WRAPPER_PREFIXES * 2:
        if all(key.startswith(prefix) for key in weights):
            weights = under_prefix(weights, prefix)
    return weights


def under_prefix(weights: Weights, prefix: str) -> Weights:
    """The tensors whose names start with `prefix`, named without it."""
    return {key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)}
