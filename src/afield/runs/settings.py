"""All of a run's settings, resolved in one order: defaults, recipe, config file, flags."""

import json
import logging
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import Field, asdict, dataclass, fields, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afield.config.options import Assignments, build_section, is_unset, parse_assignments, setting
from afield.config.recipes import read_recipe
from afield.data.settings import DataSettings
from afield.errors import AfieldError, listing, unknown_name
from afield.files import PathLike, read_text
from afield.methods.milestones import preferred_settings
from afield.methods.registry import built_in_name, find_method
from afield.models.settings import ConvTranSettings, ModelSettings
from afield.storage.migrations.settings import REMOVED, RENAMED
from afield.storage.run_folder import RunFolder, require_keys
from afield.styles.settings import StyleSettings
from afield.training.augmentation.settings import PRESETS, AugmentSettings
from afield.training.settings import (
    AverageSettings,
    HeadSettings,
    OptimSettings,
    TileSettings,
    TrainSettings,
)

if TYPE_CHECKING:
    from afield.methods.contract import Method

log = logging.getLogger(__name__)

MAX_TOML_BYTES = 2**20

# The setting behind each flag. A config file may use either name.
FLAGS = {
    "holdout": "domains.holdout",
    "source": "domains.sources",
    "backbone": "model.backbone",
    "weights": "model.weights",
    "method": "method.name",
    "stylize": "style.name",
    "steps": "train.steps",
    "seed": "train.seed",
    "image_size": "model.image_size",
    "tile": "tiles.size",
    "batch_size": "train.batch_size",
    "eval_every": "train.eval_every",
    "device": "train.device",
}
# Pairs that state one quantity in two units. A later layer may use the other unit.
_OTHER_UNIT = {"train.epochs": "train.steps", "train.evaluations": "train.eval_every"}
_OBSOLETE = {"edition", *REMOVED, *RENAMED}


@dataclass(frozen=True)
class DomainSettings:
    """The role of each domain."""

    holdout: tuple[str, ...] = setting((), "Domains that are only scored")
    sources: tuple[str, ...] = setting((), "Domains to train on; unset, all the others")
    in_domain_test: bool = setting(
        False, "Keep half of each source's validation images for scoring, like a held-out domain"
    )


SECTIONS: dict[str, type] = {
    "domains": DomainSettings,
    "data": DataSettings,
    "augment": AugmentSettings,
    "model": ModelSettings,
    "convtran": ConvTranSettings,
    "style": StyleSettings,
    "head": HeadSettings,
    "tiles": TileSettings,
    "optim": OptimSettings,
    "train": TrainSettings,
    "average": AverageSettings,
}
_FIELDS = {
    f"{title}.{each.name}": each for title, kind in SECTIONS.items() for each in fields(kind)
}


def _plain(value: Any) -> Any:
    """The value as config.json holds it."""
    return json.loads(json.dumps(value)) if isinstance(value, tuple) else value


DEFAULTS = {key: _plain(field.default) for key, field in _FIELDS.items()}


@dataclass(frozen=True)
class Settings:
    """Every section of a run's settings, resolved.

    Attributes:
        given: The keys that the user has set.
        stored: The config.json of the run that these resume, which leaves nothing to choose.
    """

    recipe: str
    domains: DomainSettings
    data: DataSettings
    augment: AugmentSettings
    model: ModelSettings
    convtran: ConvTranSettings
    style: StyleSettings
    head: HeadSettings
    tiles: TileSettings
    optim: OptimSettings
    train: TrainSettings
    average: AverageSettings
    method: Any
    method_name: str
    method_class: "type[Method]"
    given: frozenset[str] = frozenset()
    stored: Mapping[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        sections = {name: asdict(getattr(self, name)) for name in SECTIONS}
        return sections | {"method": {"name": self.method_name, **asdict(self.method)}}

    def entries(self) -> Iterator[tuple[str, Field[Any], Any]]:
        """Each setting's key, field and value."""
        for section in (*SECTIONS, "method"):
            values = getattr(self, section)
            for field in fields(values):
                yield f"{section}.{field.name}", field, getattr(values, field.name)

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """A copy with other values, by key."""
        changed = {}
        for title in {key.partition(".")[0] for key in values}:
            section = getattr(self, title)
            own = vars(section) | _section_of(values, title)
            changed[title] = build_section(type(section), title, own)
        return replace(self, **changed)

    def result_affecting(self) -> dict[str, Any]:
        """The values that decide a run's result, by key."""
        return {"method.name": self.method_name} | {
            key: _plain(value)
            for key, field, value in self.entries()
            if field.metadata.get("affects_result", True)
        }


def resolve_settings(
    flags: Mapping[str, Any],
    config: PathLike | None = None,
    assignments: Assignments = None,
    *,
    resuming: bool = False,
    recipes: Mapping[str, Mapping[str, Any]] | None = None,
) -> Settings:
    """`flags` holds `recipe` and the names in FLAGS; those that are None were not given.

    Args:
        resuming: Whether the call continues stored work, whose command may still name settings
            of an earlier release.
        recipes: Stored values of recipes, by name, to use in place of today's.
    """
    flags = with_domains_listed(merge_layers({k: v for k, v in flags.items() if v is not None}))
    given = merge_layers(_read_config(config), parse_assignments(assignments), flags)
    given = _without_obsolete(given, resuming)
    recipe = str(given.pop("recipe", "default"))
    given = PRESETS.get(str(given.get("augment.preset")).strip().lower(), {}) | given
    base = (recipes or {}).get(recipe) or recipe_values(recipe)
    base = {key: value for key, value in base.items() if value != DEFAULTS.get(key)}
    _build_sections(merge_layers(base, given))  # Fails fast, before torch is imported.

    method = given.get("method.name", base.get("method.name", "erm"))
    method_class = find_method(method)
    values = merge_layers(base, preferred_settings(method_class, recipe), given)
    values.pop("method.name", None)
    name = built_in_name(method_class) or (method if isinstance(method, str) else method.__name__)
    method_values = _section_of(values, "method")
    if method_values and not fields(method_class.Settings):
        key = next(iter(method_values))
        raise AfieldError(f"Unknown setting 'method.{key}': {name} has no settings of its own.")
    return Settings(
        recipe=recipe,
        given=frozenset(given),
        method=build_section(method_class.Settings, "method", method_values),
        method_name=name,
        method_class=method_class,
        **_build_sections(values),
    )


def recipe_values(name: str) -> dict[str, Any]:
    """The value of every setting under a recipe."""
    return DEFAULTS | read_recipe(name)


def effective_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """By key, the settings that the run of this config.json used."""
    return parse_assignments(config["settings"])


def requested_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """By key, its settings as they were resolved, before it chose any from its data."""
    return effective_values(config) | config.get("before_choices", {})


def merge_layers(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Values by their full keys, later layers overruling earlier ones."""
    merged: dict[str, Any] = {}
    for layer in layers:
        values = {full_key(key): value for key, value in layer.items()}
        restated = (old for new, old in _OTHER_UNIT.items() if not is_unset(values.get(new)))
        merged |= dict.fromkeys(restated) | values
    return merged


def with_domains_listed(values: dict[str, Any]) -> dict[str, Any]:
    """A lone name is one domain, even with a comma in it. Only `--set` splits at commas."""
    keys = FLAGS["holdout"], FLAGS["source"]
    return values | {key: [values[key]] for key in keys if isinstance(values.get(key), str)}


def full_key(key: str) -> str:
    """The section.key that `key` stands for. A method's own keys are checked later."""
    name = key.strip().replace("-", "_")
    name, known = FLAGS.get(name, name), _FIELDS
    if name in known or name in _OBSOLETE or name == "recipe" or name.startswith("method."):
        return name
    # The right name in a wrong section is nearer than any spelling.
    last = name.rpartition(".")[2]
    namesakes = [each for each in known if each.endswith(f".{last}")]
    if nearest := get_close_matches(name, namesakes, n=1, cutoff=0):
        raise AfieldError(f"Unknown setting '{key}'. Did you mean '{nearest[0]}'?")
    error = unknown_name("setting", key, [*known, *FLAGS, "recipe"])
    raise AfieldError(f"{error} `afield list settings` shows them all.")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_TOML_BYTES, encoding=None).replace("\r\n", "\n").replace("\r", "\n")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        fix = (
            'Give each key once. Beside a method\'s settings, write [method] name = "...".'
            if "overwrite" in str(error)
            else "Use plain spaces, and straight quotes: single ones around backslashes."
        )
        raise AfieldError(f"{path} is not valid TOML: {error}. {fix}") from error


def _without_obsolete(given: dict[str, Any], resuming: bool) -> dict[str, Any]:
    for key in sorted(given.keys() & _OBSOLETE):
        change = f"is now called {RENAMED[key]}" if key in RENAMED else "no longer exists"
        if not resuming:
            raise AfieldError(f"The setting {key} {change}. CHANGELOG.md has the upgrade step.")
        if key not in RENAMED:
            _warn_once(f"The setting {key} {change}, so it is ignored.")
    return {RENAMED.get(k, k): x for k, x in given.items() if k in RENAMED or k not in _OBSOLETE}


_warn_once = cache(log.warning)  # A sweep resolves its settings for each run.


def _read_config(config: PathLike | None) -> dict[str, Any]:
    """A TOML file's values, or those that a run used."""
    if config is None:
        return {}
    if (path := Path(config).expanduser()).name == "config.json":
        stored = RunFolder(path.parent).read_config()
        require_keys(path, stored, ("recipe", "settings.method"))
        if gone := stored.get("removed_stages"):
            log.warning(f"{path} used {listing(gone)}, which this release does not have.")
        local = {k for k, field in _FIELDS.items() if not field.metadata["affects_result"]}
        values = effective_values(stored) | {"recipe": stored["recipe"]}
        return {k: x for k, x in values.items() if k not in local or k.startswith("data.")}
    document = read_toml(path)
    try:
        return with_domains_listed(merge_layers(parse_assignments(document)))
    except AfieldError as error:
        raise AfieldError(f"In {config}: {error}") from error


def _section_of(values: Mapping[str, Any], section: str) -> dict[str, Any]:
    prefix = f"{section}."
    return {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}


def _build_sections(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: build_section(kind, name, _section_of(values, name))
        for name, kind in SECTIONS.items()
    }
