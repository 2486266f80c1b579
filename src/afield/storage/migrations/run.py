"""A run's config.json."""

import re
import shlex
from pathlib import Path
from typing import Any

from afield.storage.migrations.backbone import UNRECORDED
from afield.storage.migrations.recipes import LAST_EDITION, flatten, old_defaults, old_recipes
from afield.storage.migrations.settings import REMOVED, RENAMED, migrate_settings
from afield.storage.migrations.steps import Steps, apply_steps

# Settings that used to change without being given, when another was.
_UNSET_BY = {
    "train.min_steps": ("train.epochs",),
    "train.max_steps": ("train.epochs", "train.min_steps"),
    "train.eval_every": ("average.kind",),
    "head.views": ("augment.",),
    "style.name": ("style.",),
    **dict.fromkeys(("augment.camera", "augment.turn", "augment.flip"), ("augment.preset",)),
    "augment.trivial": ("augment.",),
}
# What `data.group_column` must be today to give the groups that were found without it: none, or
# one of the columns that were known.
_GROUP_COLUMNS = (
    *("-", "group", "groupid", "groupname", "groups", "patient", "patientid", "subject"),
    *("subjectid", "burst", "burstid", "sequence", "sequenceid", "seqid", "video", "videoid"),
    *("slide", "slideid", "lesionid", "caseid"),
)


def _to_2(config: dict[str, Any], folder: Path) -> None:
    """Version 1 has the settings from before the run's choices, and not which were given."""
    if "settings" not in config:  # A model adapted from a lone file has no run behind it.
        return
    edition, derived = config.pop("edition", 1), config.get("derived", {})
    requested = old_defaults() | flatten(config["settings"])
    if requested["style.name"] == "if-set":
        requested["style.name"] = "none"
    given = _given(requested, old_recipes(edition).get(config.get("recipe", ""), requested))
    given += re.findall(r"--set '?(method\.\w+)=", config.get("command") or "")
    config["given"] = [RENAMED.get(key, key) for key in given if key not in REMOVED]
    _keep_split(config, requested)

    # A GPU's batch size applied to all the runs of a study.
    requested["train.batch_size"] = derived.get("batch_size", requested["train.batch_size"])
    used = dict(requested)
    for choice in derived.get("choices", ()):
        used |= choice["settings"]
    used |= {f"train.{key}": derived[key] for key in ("steps", "eval_every") if key in derived}
    if requested["train.min_steps"] or requested["train.max_steps"]:
        # Without those limits, the epochs would give a study's remaining runs another length.
        config["for_later_runs"] = {"train.steps": used["train.steps"]}
    config["removed_settings"] = {key: requested[key] for key in REMOVED if key in requested}
    before = migrate_settings(requested)[0]
    used, config["removed_stages"] = migrate_settings(used)
    config["before_choices"] = {key: before[key] for key in used if before[key] != used[key]}
    config["settings"] = {}
    for key, value in used.items():
        section, _, name = key.partition(".")
        config["settings"].setdefault(section, {})[name] = value

    config["backbone"] = UNRECORDED if edition < LAST_EDITION else None
    config["release"] = f"{config['afield_version']} (edition {edition})"
    if (command := config.get("command") or "").startswith("afield train "):
        words = shlex.split(command)
        stored = "--config", str(folder / "config.json")
        config["command"] = shlex.join([*words[:3], *stored, *words[-2:]])
    # The method's code had a second digest, which followed its imports.
    inputs = config.get("inputs", {})
    if inputs.get("method's code", "").startswith("2:"):
        del inputs["method's code"]
    if "method's class text" in inputs:
        inputs["method's code"] = inputs.pop("method's class text")


def _keep_split(config: dict[str, Any], requested: dict[str, Any]) -> None:
    """Today more is taken for a group, a near-duplicate or a test folder."""
    config["group_columns"] = [] if requested["data.group_column"] else list(_GROUP_COLUMNS)
    config["cropped_copies_only"] = requested["data.group_near_duplicates"]
    domains = {name.casefold() for name in config.get("data", {}).get("domains", ())}
    if requested["data.layout"] == "auto" and domains & {"eval", "evaluation"}:
        requested["data.layout"] = "domains"


def _given(values: dict[str, Any], recipe: dict[str, Any]) -> list[str]:
    recipe = recipe | {"method.name": "erm"}
    changed = [key for key in values if values[key] != recipe.get(key, values[key])]
    changed = [key for key in changed if not key.startswith(("auto.", "train.gpu_"))]
    return [
        key
        for key in changed
        if (key == "style.name" and values[key] != "auto")
        or not any(other != key and other.startswith(_UNSET_BY.get(key, ())) for other in changed)
    ]


_STEPS: Steps = {2: _to_2}
FORMAT_VERSION = max(_STEPS)


def migrate_config(folder: Path, config: dict[str, Any]) -> None:
    """Update in place."""
    apply_steps(folder, config["format_version"], _STEPS, config, folder)
    config["format_version"] = FORMAT_VERSION
