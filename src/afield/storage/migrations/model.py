"""The metadata of model.safetensors and of ONNX files, which share their versions."""

from typing import Any

import numpy as np

from afield.storage.migrations.steps import Steps, apply_steps


def _to_3(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Versions 1 and 2 differ only in the keys that they may lack."""
    for key in ("rule", "appearance", "adaptation", "class_mix"):
        description.setdefault(key, None)
    description.setdefault("channels", [])


_STEPS: Steps = {3: _to_3}
FORMAT_VERSION = max(_STEPS)


def migrate_model(
    path: object, version: int, description: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    """Update in place. Only model.safetensors describes a `backbone` and a `method`."""
    apply_steps(path, version, _STEPS, description, arrays)
