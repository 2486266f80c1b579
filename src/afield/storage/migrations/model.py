"""The metadata of model.safetensors and of ONNX files, which share their versions."""

from typing import Any

import numpy as np

from afield.storage.migrations.steps import Steps, apply_steps


def _to_3(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Versions 1 and 2 differ only in the keys that they may lack."""
    for key in ("rule", "appearance", "adaptation", "parent"):
        description.setdefault(key, None)
    description.setdefault("channels", [])
    description["class_prior"] = description.pop("class_mix", None)
    # `adapt` stored what it had taken from the bias, where it changed nothing else.
    if (shift := description.pop("logit_shift", None)) is not None:
        description["adaptation"] = description["adaptation"] or {}
        if (head := arrays.get("source_head", arrays.get("head"))) is not None:
            arrays["source_head"] = np.c_[head[:, :-1], head[:, -1] + shift]
    # Labelled images were known by 6 bytes of their file's hash, which now start a fingerprint.
    rule = description["rule"] or {}
    records = {"adapting": description["adaptation"], "calibration": rule.get("about")}
    for number, (role, record) in enumerate(records.items()):
        if hashes := (record or {}).get("labelled"):
            rows = [list(each.to_bytes(6) + bytes(26)) for each in hashes]
            arrays[f"seen.{number}.{role}.fingerprints"] = np.array(rows, np.uint8)


_STEPS: Steps = {3: _to_3}
FORMAT_VERSION = max(_STEPS)


def migrate_model(
    path: object, version: int, description: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    """Update in place. Only model.safetensors describes a `backbone` and a `method`.

    Beside the metadata's arrays, `arrays` has the model's linear `head` with its bias last, if any.
    """
    apply_steps(path, version, _STEPS, description, arrays)
