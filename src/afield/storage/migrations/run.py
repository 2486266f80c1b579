"""A run's config.json."""

from typing import Any

from afield.storage.migrations.settings import migrate_settings
from afield.storage.migrations.steps import Steps, apply_steps


def _to_2(config: dict[str, Any]) -> None:
    if "settings" not in config:  # A model adapted from a lone file has no run behind it.
        return
    stored = {
        f"{section}.{name}": value
        for section, values in config["settings"].items()
        for name, value in values.items()
    }
    values, config["removed_stages"] = migrate_settings(stored)
    config["settings"] = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        config["settings"].setdefault(section, {})[name] = value


_STEPS: Steps = {2: _to_2}
FORMAT_VERSION = max(_STEPS)


def migrate_config(path: object, config: dict[str, Any]) -> None:
    """Update in place."""
    apply_steps(path, config["format_version"], _STEPS, config)
    config["format_version"] = FORMAT_VERSION
