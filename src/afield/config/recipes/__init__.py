"""Recipes: named sets of settings, one TOML file each."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from afield.config.options import parse_assignments
from afield.errors import unknown_name


@cache
def recipes() -> dict[str, str]:
    """Each recipe's name and the first line of its file."""
    found = sorted(files(__name__).iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".toml"): file.read_text("utf-8").splitlines()[0].lstrip("# ")
        for file in found
        if file.name.endswith(".toml")
    }


@cache
def read_recipe(name: str) -> dict[str, Any]:
    """Its values by their dotted keys, over those of the recipe that it extends."""
    if name not in recipes():
        raise unknown_name("recipe", name, recipes())
    values = parse_assignments(tomllib.loads((files(__name__) / f"{name}.toml").read_text("utf-8")))
    return read_recipe(values.pop("extends")) | values if "extends" in values else values
