"""A study's plan, as its TOML file states it."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Literal

from afield.config.options import build_section, parse_assignments, setting
from afield.data.benchmarks.registry import find_benchmark
from afield.errors import AfieldError, listing, unknown_name
from afield.files import PathLike
from afield.runs.settings import (
    Settings,
    full_key,
    merge_layers,
    read_toml,
    resolve_settings,
    with_domains_listed,
)

MAX_RUNS = 200_000

_TABLES = ("settings", "compare", "search", "rows", "per_data", "published", "seeds")
_LISTS = ("data", "holdout", "only_rows")
_PATH_SETTINGS = ("model.weights", "model.backbone", "data.lists", "data.root")
_PLANS_OWN = {"train.seed": "seeds", "domains.holdout": "holdout"}


@dataclass(frozen=True)
class PlanHeader:
    """The plain keys at the top of a plan."""

    data: tuple[str, ...] = setting((), "Folders, manifests or benchmarks")
    holdout: tuple[str, ...] = setting((), "The table's columns; default every domain")
    protocol: Literal["holdout", "single-source", "within-domain"] = setting(
        "holdout", "Whether a column's domain is held out, the only source, or both source and test"
    )
    leave_one_out: bool = setting(False, "Add the runs that leave-one-domain-out selection needs")
    keep: Literal["all", "chosen"] = setting("all", "Which models stay on disk")
    baseline: str | None = setting(None, "The row that others are compared with; default the first")
    title: str = setting("", "The tables' heading")
    math: bool = setting(False, "In LaTeX and Markdown, $...$ in a row's label is a formula")
    extends: str | None = setting(None, "A shipped plan that this one adds to")
    only_rows: tuple[str, ...] = setting((), "The labels of the rows to run; default all")


@dataclass(frozen=True)
class Search:
    """The candidates within a row: every point of `grid`, for each of `draws` random draws."""

    grid: Mapping[str, list[Any]] = field(default_factory=dict)
    draws: int = 1


@dataclass(frozen=True)
class Row:
    label: str
    settings: Mapping[str, Any]
    search: Search


@dataclass(frozen=True)
class Plan:
    """A parsed plan. `datasets` maps labels to data; `published` is by row, data set, column."""

    header: PlanHeader
    datasets: Mapping[str, str]
    seeds: tuple[int, ...]
    settings: Mapping[str, Any]
    per_data: Mapping[str, Mapping[str, Any]]
    rows: tuple[Row, ...]
    published: Mapping[str, Mapping[str, Mapping[str, float]]]
    smoke: bool = False
    recipes: Mapping[str, Mapping[str, Any]] | None = None  # Those of the sweep that it continues.

    def resolve(self, values: Mapping[str, Any]) -> Settings:
        resuming = self.recipes is not None
        return resolve_settings({}, None, values, resuming=resuming, recipes=self.recipes)


def shipped_plans() -> dict[str, Path]:
    """The papers' plans, by name."""
    folder = Path(str(files("afield.studies") / "papers"))
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_plan(location: PathLike) -> Plan:
    """Read a file, or a shipped plan by name. Paths in a plan start from its folder."""
    path, shipped = Path(location).expanduser(), shipped_plans()
    if not path.is_file() and not path.suffix:
        if str(location) not in shipped:
            raise unknown_name("plan", location, shipped)
        path = shipped[str(location)]
    document = read_toml(path)
    try:
        return _plan(document, path.resolve().parent)
    except AfieldError as error:
        raise AfieldError(f"In {location}: {error}") from error


def _plan(document: dict[str, Any], folder: Path) -> Plan:
    document = _extended({key.replace("-", "_"): value for key, value in document.items()})
    for key in document.keys() - {*_TABLES, *PlanHeader.__annotations__}:
        error = unknown_name("key", key, [*PlanHeader.__annotations__, *_TABLES])
        raise AfieldError(f"{error} A run's settings go under [settings].")
    plain = {key: value for key, value in document.items() if key not in _TABLES}
    plain |= {key: [plain[key]] for key in _LISTS if isinstance(plain.get(key), str)}
    header = build_section(PlanHeader, "plan", plain)
    if not header.data:
        raise AfieldError('The plan names no data. Add a line such as: data = "pacs".')
    if header.leave_one_out and header.protocol != "holdout":
        raise AfieldError(f"leave_one_out needs held-out domains, not {header.protocol}.")

    datasets = _datasets(header.data, folder)
    per_data = _table(document, "per_data")
    for name in per_data.keys() - datasets.keys():
        raise unknown_name("data set under [per_data]:", name, datasets)
    rows = _rows(document, folder)
    for label in set(header.only_rows) - {row.label for row in rows}:
        raise unknown_name("row in only_rows:", label, [row.label for row in rows])
    rows = tuple(row for row in rows if row.label in header.only_rows or not header.only_rows)
    if header.baseline not in (None, *(row.label for row in rows)):
        raise unknown_name("baseline row", header.baseline, [row.label for row in rows])
    return Plan(
        header=header,
        datasets=datasets,
        seeds=_seeds(document.get("seeds", 1)),
        settings=_settings(_table(document, "settings"), folder),
        per_data={name: _settings(_table(per_data, name), folder) for name in per_data},
        rows=rows,
        published=_published(_table(document, "published"), {*datasets, "all"}),
    )


def _extended(own: dict[str, Any]) -> dict[str, Any]:
    """The plan with what it takes from the one it extends. A row of the same label is changed."""
    if (name := own.get("extends")) is None:
        return own
    if str(name) not in (shipped := shipped_plans()):
        raise unknown_name("plan to extend:", name, shipped)
    base = _extended(read_toml(shipped[name]))
    if only := base.pop("only_rows", None):  # It must not hide the rows that are added here.
        base["rows"] = [row for row in base["rows"] if row["label"] in only]
    if "data" in own:  # What the base says of data sets that are left out does not apply.
        data = _as_list(own["data"])
        base["per_data"] = {k: v for k, v in base.get("per_data", {}).items() if k in data}
    if "only_rows" in own and base.get("baseline") not in _as_list(own["only_rows"]):
        base.pop("baseline", None)
    plan = _merged(base, own)
    if "rows" in own:
        rows = {row.get("label"): row for row in _listed_rows(base)}
        for number, row in enumerate(_listed_rows(own)):
            label = str(row["label"]) if "label" in row else number
            rows[label] = _merged(rows.get(label, {}), row)
        plan["rows"] = list(rows.values())
    return plan


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _merged(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """`own` comes last, so it also wins where it spells a setting in another way."""
    merged = {key: value for key, value in base.items() if key not in own}
    for key, value in own.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged


def _table(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := document.get(key, {}), dict):
        raise AfieldError(f"{key} must be a table, as in [{key}], not {table!r}.")
    return table


def _datasets(data: tuple[str, ...], folder: Path) -> dict[str, str]:
    datasets = {}
    for typed in data:
        path = _beside(folder, typed)
        benchmark = None if path.exists() else find_benchmark(typed)
        label = benchmark.name if benchmark else path.name if path.is_dir() else path.stem
        if label in datasets:
            raise AfieldError(f"Two data sets would both be called '{label}'. Rename one.")
        datasets[label] = benchmark.name if benchmark else str(path)
    return datasets


def _beside(folder: Path, typed: str) -> Path:
    """Resolve a path from the plan's folder, or from the current one if it exists only there."""
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 (Path's raises on an unknown user)
    found = path if os.path.lexists(path) and not os.path.lexists(folder / path) else folder / path
    return Path(os.path.abspath(found))  # noqa: PTH100 (a link keeps its name)


def _seeds(value: Any) -> tuple[int, ...]:
    if isinstance(value, str) and value.isdecimal() and len(value) < 10:
        value = int(value)
    if type(value) is int and 0 < value <= MAX_RUNS:
        return tuple(range(value))
    if isinstance(value, list) and value and all(type(seed) is int for seed in value):
        return tuple(dict.fromkeys(value))
    raise AfieldError(f"seeds must be a count such as 3, or a list such as [0, 1], not {value!r}.")


def _settings(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    settings = with_domains_listed(merge_layers(parse_assignments(table)))
    for key in settings.keys() & _PLANS_OWN.keys():
        raise AfieldError(f"{key} is not for a single run. Write `{_PLANS_OWN[key]}` at the top.")
    return {key: _anchored(key, value, folder) for key, value in settings.items()}


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """Make paths absolute, so that a run is the same on every machine and from every folder."""
    if isinstance(value, list):
        return [_anchored(key, each, folder) for each in value]
    if not isinstance(value, str):
        return value
    if key == "method.name" and ".py:" in value:
        file, _, name = value.rpartition(":")
        return f"{_beside(folder, file)}:{name}"
    if key in _PATH_SETTINGS and (path := _beside(folder, value)).exists():
        is_name = key == "model.backbone" and not (path / "config.json").exists()
        return value if is_name else str(path)
    return value


def _choices(table: Mapping[str, Any], title: str) -> dict[str, list[Any]]:
    choices = {full_key(key): value for key, value in parse_assignments(table).items()}
    for key, values in choices.items():
        if not isinstance(values, list) or not values:
            raise AfieldError(f"Under [{title}], {key} must be a list of values, not {values!r}.")
        choices[key] = [value for i, value in enumerate(values) if value not in values[:i]]
    if prod(map(len, choices.values())) > MAX_RUNS:
        raise AfieldError(f"[{title}] alone makes more than {MAX_RUNS:,} runs. Split the plan.")
    return choices


def _search(table: Mapping[str, Any], folder: Path) -> Search:
    draws = table.get("draws", 1)
    if type(draws) is not int or not 0 < draws <= MAX_RUNS:
        raise AfieldError(f"Under [search], draws must be a count such as 20, not {draws!r}.")
    grid = _choices({key: value for key, value in table.items() if key != "draws"}, "search")
    return Search({k: v for k, v in _settings(grid, folder).items() if k in grid}, draws)


def _listed_rows(document: Mapping[str, Any]) -> list[dict[str, Any]]:
    listed = document.get("rows", [{}])
    if not isinstance(listed, list) or not listed or not all(isinstance(r, dict) for r in listed):
        raise AfieldError("rows must be tables, each headed [[rows]].")
    return listed


def _rows(document: Mapping[str, Any], folder: Path) -> tuple[Row, ...]:
    """Each of [[rows]], or one blank row, with each combination under [compare]."""
    listed = _listed_rows(document)
    compare = _choices(_table(document, "compare"), "compare")
    rows = []
    for entry, values in product(listed, product(*compare.values())):
        own = {key: value for key, value in entry.items() if key not in ("label", "search")}
        varied = dict(zip(compare, values, strict=True))
        name = str(entry.get("label") or describe(merge_layers(parse_assignments(own))))
        label = ", ".join(filter(None, [name, describe(varied)])) or "afield"
        search = _search(_table(entry if "search" in entry else document, "search"), folder)
        rows.append(Row(label, _settings(parse_assignments(own) | varied, folder), search))
    if twice := [label for label, count in Counter(row.label for row in rows).items() if count > 1]:
        raise AfieldError(f"Several rows are labelled {listing(twice)}. Give each its own label.")
    return tuple(rows)


def describe(settings: Mapping[str, Any]) -> str:
    """A row's label: names stand alone, other values behind their keys."""
    names = ("recipe", "model.backbone", "method.name", "style.name")
    return ", ".join(
        str(value) if key in names else f"{key}={value}" for key, value in settings.items()
    )


def _published(table: Mapping[str, Any], datasets: set[str]) -> dict[str, Any]:
    """The figures as fractions, without those of other data sets than the plan's."""
    figures: dict[str, dict[str, dict[str, float]]] = {}
    for row in table:
        for dataset in _table(table, row):
            for column, value in _table(table[row], dataset).items():
                if type(value) not in (int, float) or not 0 <= value <= 100:
                    raise AfieldError(
                        f"The published {column} of {row} is no percentage: {value!r}."
                    )
                if dataset in datasets:
                    figures.setdefault(row, {}).setdefault(dataset, {})[column] = value / 100
    return figures
