"""Finding the runs of a soup, and checking that they began with the same weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from afield.data.names import name_key
from afield.data.settings import DataSettings
from afield.errors import AfieldError, listing
from afield.files import PathLike
from afield.runs.settings import DEFAULTS, SECTIONS, requested_values
from afield.storage.run_folder import RunFolder, folder_kind, require_keys

_CONFIG_KEYS = ("settings", "derived.image_size", "data.fingerprints", "data.holdout")
# The seed decides both the first head and which images are kept for validation.
_OF_THE_START = (
    *("train.seed", "domains.in_domain_test", "model.pool", "head.fit", "head.images"),
    *("head.penalty", *(f"convtran.{field.name}" for field in fields(SECTIONS["convtran"]))),
    *(f"data.{field.name}" for field in fields(DataSettings) if field.metadata["affects_result"]),
)


@dataclass(frozen=True)
class Ingredient:
    """A finished run. `settings` are by their dotted keys."""

    folder: RunFolder
    config: dict[str, Any]
    settings: dict[str, Any]
    validation_accuracy: float | None

    @classmethod
    def read(cls, path: Path) -> "Ingredient":
        if not (folder := RunFolder(path)).is_finished:
            raise AfieldError(f"{path} is no finished run. Name runs' folders, or a sweep.")
        if (config := folder.read_config()).keys() & {"adapted", "calibrated", "soup"}:
            raise AfieldError(f"{path} was made from another run. Name runs as they were trained.")
        require_keys(folder.config, config, _CONFIG_KEYS)
        if not folder.model.is_file():
            raise AfieldError(f'The model of {path} was not kept. A sweep needs keep = "all".')
        settings = DEFAULTS | requested_values(config)
        return cls(folder, config, settings, folder.read_summary()["validation_accuracy"])

    def start(self) -> dict[str, Any]:
        """All that decides the first weights, and the images that training never saw."""
        derived, data, inputs = self.config["derived"], self.config["data"], self.config["inputs"]
        return {
            "the held-out domains": data["holdout"],
            "the sources": data["sources"],
            "the data": data["fingerprints"],
            **{f"the {key}": derived[key] for key in ("backbone", "pretraining", "image_size")},
            **{f"the {key}": inputs.get(key) for key in ("weights file", "module's layout")},
            **{key: self.settings[key] for key in _OF_THE_START},
        }


def find_ingredients(
    runs: Sequence[PathLike], holdout: Sequence[str], seed: int | None
) -> list[Ingredient]:
    """The runs, with each sweep standing for its finished ones. `holdout` and `seed` filter."""
    found: list[Ingredient] = []
    for path in (Path(run).expanduser() for run in runs):
        within = [each for each in sorted(path.glob("runs/*/")) if RunFolder(each).is_finished]
        found += map(Ingredient.read, within if folder_kind(path) == "sweep" else [path])
    wanted = set(map(name_key, holdout))
    found = [
        each
        for each in found
        if seed in (None, each.settings["train.seed"])
        and wanted in (set(), set(map(name_key, each.config["data"]["holdout"])))
    ]
    if len(found) < 2:
        which = " with that --holdout and --seed" if holdout or seed is not None else ""
        raise AfieldError(f"A soup needs two finished runs or more, and has {len(found)}{which}.")
    for other in found[1:]:
        if differing := _differing(found[0].start(), other.start()):
            raise AfieldError(
                f"{found[0].folder.path} and {other.folder.path} do not share a start: they differ "
                f"in {listing(differing, 4)}. Average runs of one seed that differ in how they "
                "trained, as in the learning rate. --holdout and --seed choose among a sweep's."
            )
    return found


def varied_settings(ingredients: Sequence[Ingredient]) -> list[str]:
    first = ingredients[0].settings
    return sorted({key for each in ingredients for key in _differing(first, each.settings)})


def _differing(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [k for k in first | second if json.dumps(first.get(k)) != json.dumps(second.get(k))]
