"""From a plan to its runs and their places in the tables. Searches are seeded as in DomainBed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from afield.config.options import Search as Distribution
from afield.data.names import match_domains, name_key
from afield.errors import AfieldError, unknown_name
from afield.runs.resume import DIGEST_OF_SETTING, differing_keys, first_config, with_stored
from afield.runs.settings import Settings, merge_layers, requested_values, resolve_settings
from afield.seeds import domainbed_seed
from afield.studies.index import RunSlot
from afield.studies.sweep.plan import MAX_RUNS, Plan, Search

# DomainBed's search space for every method: our key, its name for it, and the distribution.
_COMMON: dict[str, tuple[str, Distribution]] = {
    "optim.lr": ("lr", lambda r: 10 ** r.uniform(-5, -3.5)),
    "optim.weight_decay": ("weight_decay", lambda r: 10 ** r.uniform(-6, -2)),
    "train.batch_size": ("batch_size", lambda r: int(2 ** r.uniform(3, 5.5))),
    "model.dropout": ("resnet_dropout", lambda r: r.choice([0.0, 0.1, 0.5])),
}
_DOMAINNET_BATCH: tuple[str, Distribution] = ("batch_size", lambda r: int(2 ** r.uniform(3, 5)))


@dataclass(frozen=True)
class PlannedRun:
    """One run of a sweep, as plain data that can be sent to another machine."""

    name: str
    dataset: str
    data: str
    values: dict[str, Any]
    title: str
    recipes: Mapping[str, Mapping[str, Any]] | None
    inherited: dict[str, Any]  # What the row's earlier runs had in place of the recipe's values.

    def settings(self, **more: Any) -> Settings:
        resuming = self.recipes is not None
        settings = resolve_settings(
            more, None, self.values, resuming=resuming, recipes=self.recipes
        )
        return settings.with_values(self.inherited)


class RunNames:
    """Finds a slot's run: the one that it had, else a stored run of its settings, else a new one.

    So editing a row trains it again, and renaming a row does not.
    """

    def __init__(self, sweep: Path | None = None, places: Sequence[RunSlot] = ()) -> None:
        self._of_slot = {_key(place): place.run for place in places}
        self._configs: dict[str, dict[str, Any]] = {}
        self._alike: dict[str, list[str]] = defaultdict(list)
        for folder in sorted(sweep.glob("runs/*/")) if sweep else ():
            if config := first_config([folder]):
                self._configs[folder.name] = config
                group = _group(config["data"]["location"] or "", requested_values(config))
                self._alike[group].append(folder.name)
        self._of_digest: dict[str, str] = {}
        self._digest_of: dict[str, str] = {}
        self._inherited: dict[str, dict[str, Any]] = {}

    def find(self, slot: RunSlot, data: str, settings: Settings) -> tuple[str, dict[str, Any]]:
        """The run's name, and the values in which the row's stored runs depart from `settings`."""
        values, name = settings.result_affecting(), self._of_slot.get(_key(slot), "")
        digest = _digest([slot.dataset, values])
        row = json.dumps([slot.dataset, slot.row, slot.searched], sort_keys=True)
        if name in self._configs:
            keeps = self._is_same(name, settings, may_have_moved=True)
        else:  # Not begun. Rows that shared it may no longer be alike.
            keeps = self._digest_of.get(name, digest) == digest
        if not name or not keeps:
            alike = self._alike.get(_group(data, values), ())
            name = self._of_digest.get(digest) or next(
                (each for each in alike if self._is_same(each, settings)), self._unused(digest)
            )
        if name in self._configs:
            stored = with_stored(settings, self._configs[name]).result_affecting()
            self._inherited[row] = {key: x for key, x in stored.items() if x != values[key]}
        self._of_digest.setdefault(digest, name)
        self._digest_of[name] = digest
        return name, self._inherited.get(row, {})

    def _is_same(self, name: str, settings: Settings, may_have_moved: bool = False) -> bool:
        """A file that has moved keeps its name. The sweep compares its contents later."""
        config = self._configs[name]
        stored, now = requested_values(config), settings.result_affecting()
        keys = set(differing_keys(settings, config))
        if config["recipe"] == settings.recipe:
            keys &= {*settings.given, *config["given"]}
        if may_have_moved:
            files = (key for key, kind in DIGEST_OF_SETTING.items() if kind in config["inputs"])
            keys -= {key for key in files if Path(str(now[key])).name == Path(stored[key]).name}
        return not keys

    def _unused(self, name: str) -> str:
        while name in self._configs or name in self._digest_of:
            name = _digest(name)
        return name


def shared_settings(plan: Plan, dataset: str) -> dict[str, Any]:
    """The settings of every run. Held-out accuracy is tracked by default, for model selection.

    No run switches to tiles by itself: only ERM could, and its row would no longer compare.
    """
    defaults = {"train.track_holdout": plan.header.protocol == "holdout", "tiles.budget": 0}
    return merge_layers(defaults, plan.settings, plan.per_data.get(dataset, {}))


def expand(
    plan: Plan, domains: Mapping[str, Sequence[str]], names: RunNames | None = None
) -> tuple[list[PlannedRun], list[RunSlot]]:
    """The distinct runs and their slots. Seeds vary last, so a full table is ready early."""
    columns = _columns(plan, domains)
    _check_size(plan, columns, domains)
    names = names or RunNames()
    runs: dict[str, PlannedRun] = {}
    places: list[RunSlot] = []
    searched_somewhere: set[str] = set()
    for seed, dataset, row in product(plan.seeds, plan.datasets, plan.rows):
        fixed = merge_layers(shared_settings(plan, dataset), row.settings, {"train.seed": seed})
        try:
            base = plan.resolve(fixed)
            searched_somewhere |= {key for key in row.search.grid if applies(key, base, row.search)}
            options = enumerate(candidates(row.search, base, fixed, seed, dataset))
            for (number, searched), column in product(options, columns[dataset]):
                for other, roles in _roles(plan, column, domains[dataset], base):
                    slot = RunSlot("", dataset, row.label, column, seed, number, other, searched)
                    run = _planned(plan, slot, merge_layers(fixed, searched, roles), names)
                    runs.setdefault(run.name, run)
                    places.append(replace(slot, run=run.name))
        except AfieldError as error:
            raise AfieldError(f"In the row '{row.label}': {error}") from error
    for key in {key for row in plan.rows for key in row.search.grid} - searched_somewhere:
        raise AfieldError(f"[search] has {key}, which applies to no row. Check its name.")
    return list(runs.values()), places


def _columns(plan: Plan, domains: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """A plan on several data sets may name the columns of only some of them."""
    wanted = plan.header.holdout
    known = {name_key(name) for names in domains.values() for name in names}
    for name in wanted:
        if name_key(name) not in known:
            raise unknown_name(
                "domain", name, [each for names in domains.values() for each in names]
            )
    return {
        dataset: match_domains([n for n in wanted if name_key(n) in map(name_key, names)], names)
        or list(names)
        for dataset, names in domains.items()
    }


def _check_size(
    plan: Plan, columns: Mapping[str, list[str]], domains: Mapping[str, Sequence[str]]
) -> None:
    options = sum(row.search.draws * prod(map(len, row.search.grid.values())) for row in plan.rows)
    cells = sum(
        len(columns[name]) * (len(domains[name]) if plan.header.leave_one_out else 1)
        for name in columns
    )
    if (count := len(plan.seeds) * options * cells) > MAX_RUNS:
        raise AfieldError(f"The plan has {count:,} runs, over the limit of {MAX_RUNS:,}. Split it.")


def _roles(
    plan: Plan, column: str, domains: Sequence[str], base: Settings
) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """The domain settings of a column's run, and then of its leave-one-out runs."""
    allowed = match_domains(base.domains.sources, domains)
    others = [name for name in allowed or domains if name != column]
    if allowed and plan.header.protocol != "holdout":
        raise AfieldError(
            f"Under the protocol {plan.header.protocol} each column is the source. "
            "Leave out `source`, and choose the columns by `holdout`."
        )
    if plan.header.protocol == "single-source":
        yield None, {"holdout": others, "source": [column]}
    elif plan.header.protocol == "within-domain":
        yield None, {"source": [column], "domains.in_domain_test": True}
    else:
        for other in [None, *(others if plan.header.leave_one_out else ())]:
            sources = [name for name in others if name != other]
            if not sources:
                raise AfieldError(
                    f"Holding out {column} and {other or 'no other'} leaves no source."
                )
            held = [name for name in domains if name in (column, other)]
            yield other, {"holdout": held, "source": sources if allowed else []}


def _planned(plan: Plan, slot: RunSlot, values: dict[str, Any], names: RunNames) -> PlannedRun:
    settings, data = plan.resolve(values), plan.datasets[slot.dataset]
    name, inherited = names.find(slot, data, settings)
    domains = "+".join(settings.domains.holdout or settings.domains.sources)
    title = f"{slot.dataset}/{domains}, {slot.row}, seed {slot.seed}"
    return PlannedRun(name, slot.dataset, data, values, title, plan.recipes, inherited)


def candidates(
    search: Search, base: Settings, fixed: Mapping[str, Any], seed: int, dataset: str
) -> list[dict[str, Any]]:
    """What each candidate changes in `base`. What the plan has `fixed` is never drawn."""
    grid = {key: values for key, values in search.grid.items() if applies(key, base, search)}
    space = _COMMON | ({"train.batch_size": _DOMAINNET_BATCH} if dataset == "domainnet" else {})
    for field in fields(base.method):
        if distribution := field.metadata.get("search"):
            name = field.metadata["search_name"] or field.name
            space[f"method.{field.name}"] = name, distribution
    taken = {*fixed, *grid, *base.method_class.prefers}
    space = {key: entry for key, entry in space.items() if key not in taken}
    return [
        _draw(space, draw, seed) | dict(zip(grid, point, strict=True))
        for draw in range(search.draws)
        for point in product(*grid.values())
    ]


def applies(key: str, base: Settings, search: Search) -> bool:
    """Whether searching `key` can change a row: n and d mean nothing without stylization."""
    section, _, name = key.partition(".")
    if name == "name" or f"{section}.name" in search.grid:
        return True
    if section == "method":
        return hasattr(base.method, name)
    return section != "style" or base.style.name != "none"


def _draw(
    space: Mapping[str, tuple[str, Distribution]], draw: int, trial_seed: int
) -> dict[str, Any]:
    if draw == 0:  # The first candidate is the defaults.
        return {}
    seed = domainbed_seed(draw, trial_seed)
    return {
        key: np.asarray(distribution(np.random.RandomState(domainbed_seed(seed, name)))).item()
        for key, (name, distribution) in space.items()
    }


def _key(slot: RunSlot) -> tuple[object, ...]:
    return slot.dataset, slot.row, slot.column, slot.seed, slot.candidate, slot.validates_on


def _group(data: str, values: dict[str, Any]) -> str:
    """What two runs must have in common to be worth comparing."""
    keys = "train.seed", "domains.holdout", "method.name"
    return json.dumps([Path(data).name, *(values[key] for key in keys)])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
