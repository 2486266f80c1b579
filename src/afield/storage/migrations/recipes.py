"""The defaults and recipes of releases up to e08a909, which numbered recipes by edition.

Their folders do not state every value. recipes.json holds the rest and is never edited. It keys a
recipe by its name and the last edition that had it.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

LAST_EDITION = 3


@cache
def _stored() -> dict[str, Any]:
    return json.loads((files(__package__) / "recipes.json").read_text("utf-8"))


def flatten(sections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{title}.{key}": x for title, each in sections.items() for key, x in each.items()}


def old_defaults() -> dict[str, Any]:
    return flatten(_stored()["defaults"])


def old_recipes(edition: int) -> dict[str, dict[str, Any]]:
    """By name, the value of every setting under each recipe."""
    found: dict[str, dict[str, Any]] = {}
    for key, values in _stored()["recipes"].items():
        name, last = key.split()
        if int(last) >= edition:
            found.setdefault(name, old_defaults() | values)
    return found
