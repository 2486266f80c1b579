"""Resuming: a stored run's settings, and the check that a call means the same run."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from afield.errors import AfieldError, listing
from afield.runs.settings import DEFAULTS, Settings, effective_values, requested_values
from afield.storage.run_folder import OtherRunError, RunFolder, require_keys

# The settings that may name files, and the digests in config.json that identify those.
DIGEST_OF_SETTING = {
    "model.backbone": "backbone folder",
    "model.weights": "weights file",
    "method.name": "method's code",
}
_NOT_TRAINED = {
    "calibrated": "a calibrated model",
    "adapted": "an adapted model",
    "distilled": "a distilled model",
    "soup": "a soup of other runs",
    "zero_shot": "a zero-shot model",
}
_CONFIG_KEYS = (
    *("command", "recipe", "given", "settings.method.name", "derived.backbone", "environment"),
    *("data.location", "data.domains", "data.sources", "data.holdout", "data.fingerprints"),
    *("data.images.train", "data.images.validation", "data.images.test"),
)


def first_config(folders: Iterable[Path]) -> dict[str, Any] | None:
    """The config.json of the first trained run among `folders`."""
    for folder in map(RunFolder, folders):
        with suppress(AfieldError):  # No run, or a damaged one, which claiming it will say.
            require_keys(folder.config, config := folder.read_config(), _CONFIG_KEYS)
            return config
    return None


def with_stored(settings: Settings, config: Mapping[str, Any] | None) -> Settings:
    """`settings` with the stored run's value wherever neither call gave one.

    So a change of the defaults never affects stored work, and only given values can differ.
    """
    if config is None or config["recipe"] != settings.recipe:
        return settings
    stored = DEFAULTS | requested_values(config) | config.get("for_later_runs", {})
    given = {*settings.given, *config["given"]}
    kept = (key for key in settings.result_affecting() if key in stored and key not in given)
    return settings.with_values({key: stored[key] for key in kept if key != "method.name"})


def as_begun(settings: Settings, config: Mapping[str, Any]) -> Settings:
    """The stored run's effective settings and backbone. Call `require_same` first."""
    # The data is read as it was asked for, on which its fingerprints depend.
    keys = [key for key in config.get("before_choices", ()) if not key.startswith("data.")]
    used = effective_values(config)
    return replace(settings.with_values({key: used[key] for key in keys}), stored=config)


def differing_keys(settings: Settings, config: Mapping[str, Any]) -> list[str]:
    """The settings whose values are neither what the stored run was asked for nor what it used."""
    requested, effective = DEFAULTS | requested_values(config), effective_values(config)
    return [
        key
        for key, value in settings.result_affecting().items()
        if value not in (requested.get(key, value), effective.get(key, requested.get(key)))
    ]


def require_same(
    folder: RunFolder,
    settings: Settings,
    fingerprints: Mapping[str, str] | None,
    inputs: Mapping[str, str],
) -> None:
    """Refuse settings, data or input files other than the stored ones, naming what differs."""
    config = folder.read_config()
    differences = [f"it is {what}" for key, what in _NOT_TRAINED.items() if config.get(key)][:1]
    known = config.get("inputs", {})
    if not differences:
        require_keys(folder.config, config, _CONFIG_KEYS)
        settings = with_stored(settings, config)
        stored, now = DEFAULTS | requested_values(config), settings.result_affecting()
        differences = [
            f"{key} was {json.dumps(stored.get(key))} and is now {json.dumps(now[key])}"
            for key in differing_keys(settings, config)
            # A file that has only moved is the same file.
            if known.get(name := DIGEST_OF_SETTING.get(key, ""), 0) != inputs.get(name)
        ]
    if not differences:
        if fingerprints is not None:
            differences = _data_differences(config["data"]["fingerprints"], fingerprints)
        differences += [f"the {name} changed" for name in changed_inputs(known, inputs)]
    if differences:
        raise OtherRunError(
            f"{folder.path} holds another run: {listing(differences, 6)}. "
            "Choose another --out, or pass --overwrite to replace it."
        )


def changed_inputs(stored: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The names of the inputs that differ. A run can tell only by the digests that it stored."""
    return [name for name, digest in now.items() if stored.get(name, digest) != digest]


def _data_differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    def change(domain: str) -> str:
        if domain in old and domain in new:
            return f"the data of domain '{domain}' has changed"
        return f"domain '{domain}' is {'new in' if domain in new else 'gone from'} the data"

    return [change(name) for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
