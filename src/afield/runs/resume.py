"""Resuming: a stored run's recipe edition and batch size, and the check that it is the same run."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from afield.config.options import parse_assignments
from afield.config.recipes import EDITION
from afield.errors import AfieldError, listing
from afield.runs.settings import Settings
from afield.storage.run_folder import RunFolder, require_keys

# The settings that may name files, and the digests in config.json that identify those.
DIGEST_OF_SETTING = {
    "model.backbone": "backbone folder",
    "model.weights": "weights file",
    "method.name": "method's code",
}
_NOT_TRAINED = {
    "calibrated": "a calibrated model",
    "adapted": "an adapted model",
    "soup": "a soup of other runs",
}
_CONFIG_KEYS = (
    *("command", "recipe", "settings.method.name", "derived.backbone", "environment"),
    *("data.location", "data.domains", "data.sources", "data.holdout", "data.fingerprints"),
    *("data.images.train", "data.images.validation", "data.images.test"),
)


def edition_of(*folders: Path) -> int:
    """The recipe edition of the first run among `folders`; with none there, the newest."""
    config = _first_config(folders)
    return config.get("edition", 1) if config else EDITION


def was_sized_for_gpu(folders: Iterable[Path]) -> bool | None:
    """Whether the first run among `folders` took the GPU batch size; None if there is none."""
    config = _first_config(folders)
    return config.get("derived", {}).get("sized_for_gpu", False) if config else None


def require_same(
    folder: RunFolder,
    settings: Settings,
    fingerprints: Mapping[str, str],
    inputs: Mapping[str, str],
) -> None:
    """Refuse settings, data or input files other than the stored ones, naming what differs."""
    from afield.runs.provenance import changed_inputs  # It imports torch.

    config = folder.read_config()
    made = [f"it is {what}" for key, what in _NOT_TRAINED.items() if config.get(key)]
    if not made:
        require_keys(folder.config, config, _CONFIG_KEYS)
    stored = parse_assignments(config.get("settings", {}))
    # A setting that the run's release did not have yet was at its default.
    stored = {key: field.default for key, field, _ in settings.entries()} | stored
    known = config.get("inputs", {})
    # A file that has only moved is the same file.
    moved = [
        key for key, name in DIGEST_OF_SETTING.items() if known.get(name, 0) == inputs.get(name)
    ]
    differences = [
        f"{key} was {json.dumps(stored.get(key))} and is now {json.dumps(value)}"
        for key, value in settings.result_affecting().items()
        if json.dumps(stored.get(key)) != json.dumps(value) and key not in moved
    ]
    differences = made[:1] or differences
    if not differences:
        differences = _data_differences(config["data"]["fingerprints"], fingerprints)
        changed = changed_inputs(known, inputs)
        differences += [f"the {name} changed" for name in changed]
    if differences:
        raise AfieldError(
            f"{folder.path} holds another run: {listing(differences, 6)}. "
            "Choose another --out, or pass --overwrite to replace it."
        )


def _data_differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    def change(domain: str) -> str:
        if domain in old and domain in new:
            return f"the data of domain '{domain}' has changed"
        return f"domain '{domain}' is {'new in' if domain in new else 'gone from'} the data"

    return [change(name) for name in sorted({*old, *new}) if old.get(name) != new.get(name)]


def _first_config(folders: Iterable[Path]) -> dict[str, Any] | None:
    for folder in folders:
        with suppress(AfieldError):  # No run, or a damaged one, which claiming it will say.
            return RunFolder(folder).read_config()
    return None
