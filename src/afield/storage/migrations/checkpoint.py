"""checkpoint.pt."""

from typing import Any

from afield.storage.migrations.steps import Steps, apply_steps


def _to_2(state: dict[str, Any]) -> None:
    """Version 1 kept the starting weights too, for weight interpolation."""
    state["probe_accuracy"] = (state.pop("start", None) or {}).get("accuracy")
    state.setdefault("loss_scale", {})


_STEPS: Steps = {2: _to_2}
FORMAT_VERSION = max(_STEPS)


def migrate_checkpoint(path: object, version: int, state: dict[str, Any]) -> None:
    """Update in place."""
    apply_steps(path, version, _STEPS, state)
