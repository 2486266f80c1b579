"""Hyperparameter search within a row: a grid, and random search seeded as in DomainBed."""

from collections.abc import Mapping
from dataclasses import fields
from itertools import product
from typing import Any

import numpy as np

from afield.config.options import Search as Distribution
from afield.runs.settings import Settings
from afield.seeds import domainbed_seed
from afield.studies.sweep.plan import Search

# DomainBed's search space for every method: our key, its name for it, and the distribution.
_COMMON: dict[str, tuple[str, Distribution]] = {
    "optim.lr": ("lr", lambda r: 10 ** r.uniform(-5, -3.5)),
    "optim.weight_decay": ("weight_decay", lambda r: 10 ** r.uniform(-6, -2)),
    "train.batch_size": ("batch_size", lambda r: int(2 ** r.uniform(3, 5.5))),
    "model.dropout": ("resnet_dropout", lambda r: r.choice([0.0, 0.1, 0.5])),
}
_DOMAINNET_BATCH: tuple[str, Distribution] = ("batch_size", lambda r: int(2 ** r.uniform(3, 5)))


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
