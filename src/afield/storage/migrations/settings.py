"""Stored settings, by their dotted keys. Each change to a setting is one line of a table."""

from collections.abc import Callable, Mapping
from typing import Any

# Old key: new key.
RENAMED: dict[str, str] = {"auto.symmetry": "augment.check"}
# Key: its value when it did nothing, and the stage that it otherwise switched on. A run that goes
# on without that stage says so in its summary. With no stage, results never depended on it.
REMOVED: dict[str, tuple[Any, str | None]] = {
    "augment.trivial": (None, "TrivialAugment"),
    "rewind.least_kept": (1.0, "WiSE-FT"),
    # Whatever these chose, a run has stored.
    **{f"auto.{x}": (None, None) for x in ("probe", "lr", "steps", "stretch", "camera", "detail")},
    **dict.fromkeys(("train.gpu_stretch", "train.gpu_batch_size", "train.compile"), (None, None)),
    **dict.fromkeys(("train.min_steps", "train.max_steps"), (None, None)),
    **dict.fromkeys(("augment.place", "rewind.full_gain", "rewind.few_images"), (None, None)),
}
# New key: the value that does what earlier releases did, where that is not the default.
ADDED: dict[str, Any] = {
    "data.group_near_duplicates": False,
    "data.groups_from_names": False,
    "data.multi_label": "never",
    "model.keep_aspect": False,
}
# Key: a function from its old value to today's.
CONVERTED: dict[str, Callable[[Any], Any]] = {}


def migrate_settings(stored: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Today's values for an earlier release's, and the stages among them that no longer exist."""
    values, gone = dict(ADDED), []
    for key, value in stored.items():
        if key not in REMOVED:
            values[RENAMED.get(key, key)] = CONVERTED[key](value) if key in CONVERTED else value
        elif (stage := REMOVED[key][1]) and value != REMOVED[key][0] and stage not in gone:
            gone.append(stage)
    return values, gone
