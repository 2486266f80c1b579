"""All of a run's settings, resolved in one order: defaults, recipe, config file, flags."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import Field, asdict, dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afield.config.options import Assignments, build_section, parse_assignments, setting
from afield.config.recipes import EDITION, read_recipe
from afield.data.loading.augment import PRESETS, AugmentSettings
from afield.data.settings import DataSettings
from afield.errors import AfieldError, unknown_name
from afield.files import PathLike, read_text
from afield.methods.milestones import preferred_settings
from afield.methods.registry import built_in_name, find_method
from afield.models.settings import ConvTranSettings, ModelSettings
from afield.styles.settings import StyleSettings
from afield.training.settings import (
    AutoSettings,
    AverageSettings,
    HeadSettings,
    OptimSettings,
    RewindSettings,
    TrainSettings,
)

if TYPE_CHECKING:
    from afield.methods.contract import Method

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
    "batch_size": "train.batch_size",
    "eval_every": "train.eval_every",
    "device": "train.device",
}
# Setting the first of a pair would do nothing while an earlier layer's second one stands.
_DISPLACES = {"train.epochs": "train.steps", "train.evaluations": "train.eval_every"}
# What a recipe gives up when one of these is set, since it would work against it.
_OVERRULES = {
    "train.steps": ("auto.steps",),
    "train.epochs": ("train.min_steps", "train.max_steps", "train.gpu_stretch", "auto.steps"),
    "train.min_steps": ("train.max_steps", "auto.steps"),
    "train.max_steps": ("train.gpu_stretch", "auto.steps"),
    "train.batch_size": ("train.gpu_batch_size",),
    "optim.lr": ("auto.lr",),
    "model.tune": ("auto.probe",),
    "augment.flip": ("augment.trivial", "auto.symmetry"),
    "augment.turn": ("auto.symmetry",),
    "augment.camera": ("auto.camera",),
    "augment.trivial": ("auto.camera", "head.views"),
    "augment.place": ("auto.camera", "auto.symmetry"),
    **{
        f"augment.{name}": ("augment.trivial", "auto.camera", "head.views")
        for name in ("min_area", "jitter", "hue", "grayscale")
    },
    **{
        f"model.{name}": ("auto.detail",)
        for name in ("image_size", "patch_grid", "drop_patches", "backbone", "weights")
    },
}
RECIPE_KEYS = ("recipe", "edition")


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
    "optim": OptimSettings,
    "train": TrainSettings,
    "average": AverageSettings,
    "rewind": RewindSettings,
    "auto": AutoSettings,
}
_KEYS = [f"{title}.{field.name}" for title, kind in SECTIONS.items() for field in fields(kind)]


@dataclass(frozen=True)
class Settings:
    """Every section of a run's settings, resolved."""

    recipe: str
    edition: int
    domains: DomainSettings
    data: DataSettings
    augment: AugmentSettings
    model: ModelSettings
    convtran: ConvTranSettings
    style: StyleSettings
    head: HeadSettings
    optim: OptimSettings
    train: TrainSettings
    average: AverageSettings
    rewind: RewindSettings
    auto: AutoSettings
    method: Any
    method_name: str
    method_class: "type[Method]"

    def to_json(self) -> dict[str, Any]:
        sections = {name: asdict(getattr(self, name)) for name in SECTIONS}
        return sections | {"method": {"name": self.method_name, **asdict(self.method)}}

    def entries(self) -> Iterator[tuple[str, Field[Any], Any]]:
        """Each setting's key, field and value."""
        for section in (*SECTIONS, "method"):
            values = getattr(self, section)
            for field in fields(values):
                yield f"{section}.{field.name}", field, getattr(values, field.name)

    def non_default(self) -> dict[str, Any]:
        """The result-affecting values that are not defaults. A new setting adds none."""
        defaults = {key: field.default for key, field, _ in self.entries()}
        return {
            key: value
            for key, value in self.result_affecting().items()
            if (tuple(value) if isinstance(value, list) else value) != defaults.get(key, "erm")
        }

    def result_affecting(self) -> dict[str, Any]:
        """The values that decide a run's result, by key."""
        return {"method.name": self.method_name} | {
            key: list(value) if isinstance(value, tuple) else value
            for key, field, value in self.entries()
            if field.metadata.get("affects_result", True)
        }


def resolve_settings(
    flags: Mapping[str, Any],
    config: PathLike | None = None,
    assignments: Assignments = None,
    edition: int = EDITION,
) -> Settings:
    """`flags` holds `recipe` and the names in FLAGS; those that are None were not given.

    `edition` is that of the recipes, unless the user has named one.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    given = with_domains_listed(merge_layers(given))
    chosen = merge_layers(_read_config(config), parse_assignments(assignments), given)
    recipe = str(chosen.pop("recipe", "default"))
    edition = _known_edition(chosen.pop("edition", edition))
    preset = str(chosen.get("augment.preset")).strip().lower()
    chosen = PRESETS.get(preset, {}) | chosen
    from_recipe = parse_assignments(read_recipe(recipe, edition))
    _build_sections(_yielding(from_recipe, chosen))  # Fails fast, before torch is imported.

    method = chosen.get("method.name", from_recipe.get("method.name", "erm"))
    method_class = find_method(method)
    preferred = preferred_settings(method_class, recipe, edition)
    values = _yielding(from_recipe, merge_layers(preferred, chosen))
    if values.get("average.kind") == "swad" and "train.eval_every" not in chosen:
        values["train.eval_every"] = None  # SWAD has a pace of its own: see Schedule.
    if values.get("style.name") == "if-set" and len(_section_of(values, "style")) > 1:
        values["style.name"] = "auto"
    values.pop("method.name", None)
    name = built_in_name(method_class) or (method if isinstance(method, str) else method.__name__)
    method_values = _section_of(values, "method")
    if method_values and not fields(method_class.Settings):
        key = next(iter(method_values))
        raise AfieldError(f"Unknown setting 'method.{key}': {name} has no settings of its own.")
    return Settings(
        recipe=recipe,
        edition=edition,
        method=build_section(method_class.Settings, "method", method_values),
        method_name=name,
        method_class=method_class,
        **_build_sections(values),
    )


def merge_layers(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Values by their full keys, later layers overruling earlier ones."""
    merged: dict[str, Any] = {}
    for layer in layers:
        values = {full_key(key): value for key, value in layer.items()}
        merged |= {old: None for new, old in _DISPLACES.items() if new in values} | values
    return merged


def with_domains_listed(values: dict[str, Any]) -> dict[str, Any]:
    """A lone name is one domain, even with a comma in it. Only `--set` splits at commas."""
    keys = FLAGS["holdout"], FLAGS["source"]
    return values | {key: [values[key]] for key in keys if isinstance(values.get(key), str)}


def full_key(key: str) -> str:
    """The section.key that `key` stands for. A method's own keys are checked later."""
    name = key.strip().replace("-", "_")
    name, known = FLAGS.get(name, name), _KEYS
    if name in known or name in RECIPE_KEYS or name.startswith("method."):
        return name
    # The right name in a wrong section is nearer than any spelling.
    last = name.rpartition(".")[2]
    namesakes = [each for each in known if each.endswith(f".{last}")]
    if nearest := get_close_matches(name, namesakes, n=1, cutoff=0):
        raise AfieldError(f"Unknown setting '{key}'. Did you mean '{nearest[0]}'?")
    error = unknown_name("setting", key, [*known, *FLAGS, *RECIPE_KEYS])
    raise AfieldError(f"{error} `afield list settings` shows them all.")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_TOML_BYTES, encoding=None).replace("\r\n", "\n").replace("\r", "\n")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        cure = (
            'Give each key once. Beside a method\'s settings, write [method] name = "...".'
            if "overwrite" in str(error)
            else "Use plain spaces, and straight quotes: single ones around backslashes."
        )
        raise AfieldError(f"{path} is not valid TOML: {error}. {cure}") from error


def _yielding(recipe: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    overruled = {key for given in chosen for key in _OVERRULES.get(given, ())}
    return merge_layers({key: recipe[key] for key in recipe if key not in overruled}, chosen)


def _known_edition(value: Any) -> int:
    if str(value).strip() not in map(str, range(1, EDITION + 1)):
        raise AfieldError(
            f"The recipes' edition must be from 1 to {EDITION}, not {value!r}. "
            "A later one needs a newer afield."
        )
    return int(value)


def _read_config(config: PathLike | None) -> dict[str, Any]:
    if config is None:
        return {}
    document = read_toml(Path(config).expanduser())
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
