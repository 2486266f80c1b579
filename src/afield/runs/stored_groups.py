"""The groups that a stored run began with, where more or other groups are found today.

A run's split follows from its groups, so it can only continue with those.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from afield.data.open import open_data
from afield.data.settings import NO_COLUMN, DataSettings
from afield.errors import AfieldError
from afield.runs.inputs import RunInputs
from afield.runs.resume import first_config


def config_of_earlier_split(folders: Iterable[Path]) -> dict[str, Any] | None:
    """The config.json of the first of these runs that may have been split by other groups."""
    configs = (first_config([folder]) for folder in folders)
    return next((config for config in configs if config and "group_columns" in config), None)


def groupings(
    inputs: RunInputs, settings: DataSettings, config: Mapping[str, Any] | None
) -> Iterator[RunInputs]:
    """`inputs`, and then the same images in each grouping that the stored run may have had."""
    yield inputs
    today = inputs.catalogue
    for column in (config or {}).get("group_columns", ()):
        if column != NO_COLUMN and today.group_kind != "column":
            continue
        try:
            listed = open_data(inputs.data, replace(settings, group_column=column))
        except AfieldError:  # The table has no such column.
            continue
        if all(np.array_equal(listed.rows[x], today.rows[x]) for x in ("domain", "spelling")):
            yield replace(inputs, screener=replace(inputs.screener, listed=listed))


def with_stored_groups(
    inputs: RunInputs,
    settings: DataSettings,
    config: Mapping[str, Any] | None,
    progress: bool = True,
    fingerprints: Mapping[str, str] | None = None,
) -> RunInputs:
    """The grouping that has these `fingerprints`, by default the run's. If none has, `inputs`."""
    if not config or "group_columns" not in config:
        return inputs
    fingerprints = fingerprints or config["data"]["fingerprints"]
    domains = [name for name in inputs.catalogue.domains if name in fingerprints]
    for each in groupings(inputs, settings, config):
        if each.screener.examine(settings, domains, progress).fingerprints == fingerprints:
            return each
    return inputs


def ignored_groups(folder: Path, today: RunInputs, used: RunInputs) -> list[str]:
    """The warning, if any, that the work in `folder` is not split by the groups found today."""
    if np.array_equal(today.catalogue.groups, used.catalogue.groups):
        return []
    return [
        f"{folder} keeps the split that it began with, which ignores the groups from "
        f"{today.catalogue.group_source}. Its scores on the source domains may be too good. "
        "Train again with --overwrite to keep each group together."
    ]
