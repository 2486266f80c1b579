"""What config.json records besides the settings: versions, hardware and the identity of inputs."""

import hashlib
import inspect
import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from afield.errors import AfieldError
from afield.methods.registry import built_in_name
from afield.models.pretrained_spec import backbone_folder
from afield.models.repository import Repository
from afield.models.weight_files import weights_location
from afield.runs.settings import Settings
from afield.storage.run_folder import RunFolder

_LIBRARIES = ("torch", "torchvision", "timm", "pillow", "numpy", "scikit-learn")


def environment(device: torch.device, precision: str, processes: int) -> dict[str, Any]:
    """The versions and hardware that can change the last bits of a result."""
    return {
        "python": platform.python_version(),
        **{name: version(name) for name in _LIBRARIES},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "precision": precision,
        "threads": torch.get_num_threads(),
        "processes": processes,
    }


def input_digests(settings: Settings, module: nn.Module | None) -> dict[str, str]:
    """Digests of inputs that can change while their names stay the same."""
    digests = {}
    if settings.model.weights:
        path = weights_location(settings.model.weights)
        path = RunFolder(path).model if path.is_dir() else path
        with suppress(OSError):
            digests["weights file"] = _file_digest(path)
    if module is None and (folder := backbone_folder(settings.model.backbone)):
        files = sorted(folder.glob("*config.json"))
        if settings.model.pretrained and not settings.model.weights:
            with suppress(AfieldError):  # Building the backbone will say what is wrong.
                files += Repository(str(folder)).weight_files()
        with suppress(OSError):
            digests["backbone folder"] = _digest(" ".join(map(_file_digest, files)))
    if not built_in_name(settings.method_class):
        with suppress(OSError, TypeError):  # A class typed at the prompt has no source.
            digests["method's code"] = _digest(inspect.getsource(settings.method_class))
    if module is not None:
        shapes = [(name, list(tensor.shape)) for name, tensor in module.state_dict().items()]
        digests["module's layout"] = _digest(repr(shapes))
    return digests


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
