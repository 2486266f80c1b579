"""`afield list`."""

import tomllib
from dataclasses import fields
from json import dumps
from typing import Any

from afield.cli import flags
from afield.cli.flags import argument
from afield.cli.output import print_json, print_table
from afield.errors import unknown_name
from afield.methods.built_in import BUILT_IN, FAMILIES, NEEDS, Entry
from afield.methods.registry import find_method, installed_methods

_KINDS = ("methods", "backbones", "recipes", "benchmarks", "plans")


def list_things(
    what: str | None = argument("[WHAT]", "One of those kinds, or a name.", None),
    json: flags.Json = False,
) -> None:
    """List methods, backbones, recipes, benchmarks, plans or settings.

    The name of a method or a recipe lists its settings, and that of a plan prints the plan.
    """
    if what is None or what in _KINDS:
        found = {kind: _names(kind) for kind in _KINDS if what in (None, kind)}
        if json:
            print_json(
                found | ({"method_details": _method_details()} if "methods" in found else {})
            )
        for kind, names in () if json else found.items():
            if kind == "methods":
                _print_methods()
            else:
                print_table((kind, ""), names.items(), left=2)
            print()
        return
    from afield.studies.sweep.plan import shipped_plans

    if path := shipped_plans().get(what):
        text = path.read_text("utf-8")
        if json:
            print_json({"plan": tomllib.loads(text)})
        else:
            print(text, end="")
        return
    settings = _settings(what)
    if json:
        print_json({"settings": settings})
    elif settings:
        rows = [(key, dumps(each["default"]), each["help"]) for key, each in settings.items()]
        print_table(("setting", "default", "meaning"), rows, left=3)
    else:
        print(f"{what} has no settings of its own.")


def _names(kind: str) -> dict[str, str]:
    from afield.config.recipes import recipes
    from afield.data.benchmarks.registry import BENCHMARKS
    from afield.models.names import BACKBONE_PATTERNS, BACKBONES

    if kind == "methods":
        return {name: entry.about for name, entry in BUILT_IN.items()} | installed_methods()
    if kind == "benchmarks":
        return BENCHMARKS
    if kind == "plans":
        from afield.studies.sweep.plan import read_plan, shipped_plans

        return {name: read_plan(path).header.title for name, path in shipped_plans().items()}
    return BACKBONES | BACKBONE_PATTERNS if kind == "backbones" else recipes()


def _method_details() -> dict[str, dict[str, Any]]:
    """Each built-in method's family and needs."""

    return {
        name: {"family": family, "needs": [NEEDS[letter] for letter in entry.needs.split()]}
        for family, members in FAMILIES.items()
        for name, entry in members.items()
    }


def _print_methods() -> None:
    installed = {name: Entry("", about) for name, about in installed_methods().items()}
    rows = [
        ("" if number else family, name, entry.needs, entry.about)
        for family, members in (FAMILIES | {"Installed": installed}).items()
        for number, (name, entry) in enumerate(members.items())
    ]
    print_table(("family", "method", "needs", ""), rows, left=4)
    print("Needs: " + "; ".join(f"{letter}, {need}" for letter, need in NEEDS.items()) + ".")


def _settings(what: str) -> dict[str, dict[str, Any]]:
    from afield.config.options import parse_assignments
    from afield.config.recipes import read_recipe
    from afield.runs.settings import SECTIONS

    methods, recipes = _names("methods"), _names("recipes")
    if what == "settings" or what in recipes:
        values = parse_assignments(read_recipe("default" if what == "settings" else what))
        sections = SECTIONS
    elif what.lower() in methods or what in methods or ".py" in what:
        values, sections = {}, {"method": find_method(what).Settings}
    else:
        raise unknown_name(
            "topic", what, [*_KINDS, "settings", *methods, *recipes, *_names("plans")]
        )
    return {
        f"{title}.{field.name}": {
            "default": values.get(f"{title}.{field.name}", field.default),
            "help": field.metadata.get("help", "").rstrip("."),
        }
        for title, section in sections.items()
        for field in fields(section)
    }
