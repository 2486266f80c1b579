"""Recipes: named sets of settings, one TOML file each.

A recipe that is tuned again leaves its old file in the folder of the last edition that had it, so
that work begun under that edition can go on.
"""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from afield.errors import unknown_name

EDITION = 3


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
def read_recipe(name: str, edition: int = EDITION) -> dict[str, Any]:
    if name not in recipes():
        raise unknown_name("recipe", name, recipes())
    here = files(__name__)
    folders = [*(here / f"edition-{number}" for number in range(edition, EDITION)), here]
    file = next(file for folder in folders if (file := folder / f"{name}.toml").is_file())
    return tomllib.loads(file.read_text("utf-8"))
