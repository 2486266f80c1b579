"""sweep.json."""

from typing import Any

from afield.storage.migrations.recipes import old_recipes
from afield.storage.migrations.settings import migrate_settings
from afield.storage.migrations.steps import Steps, apply_steps


def _to_4(index: dict[str, Any]) -> None:
    """The recipes' values replace their edition. Version 1 states none, and had the first."""
    index.pop("plan_folder", None)
    recipes = old_recipes(index.pop("edition", 1))
    for values in recipes.values():
        # The limits on the steps are gone, and the epochs alone would make short runs.
        values["train.steps"] = values["train.min_steps"] or values["train.steps"]
    index["recipes"] = {name: migrate_settings(values)[0] for name, values in recipes.items()}


_STEPS: Steps = {4: _to_4}
FORMAT_VERSION = max(_STEPS)


def migrate_index(path: object, index: dict[str, Any]) -> None:
    """Update in place, and take out the version."""
    apply_steps(path, index.pop("format_version"), _STEPS, index)
