"""Describe afield's public interface as plain data, and find what a later one breaks."""

import dataclasses
import inspect
import re

import afield

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe_commands(run):
    """The arguments and flags of each command. `run` gives the output of a command line."""
    overview = run("--help")
    names = [entry.split()[0] for entry in _help_entries(overview, "Commands")]
    pages = {"afield": overview} | {name: run(name, "--help") for name in names}
    return {name: _describe_command(page) for name, page in pages.items()}


def _describe_command(page):
    parameters = {}
    for position, entry in enumerate(_help_entries(page, "Arguments")):
        name = re.search(r"\w+", entry)[0].upper()
        parameters[name] = {"position": position, "many": "..." in entry.split()[0]}
        parameters[name] |= _help_notes(entry)
    for entry in _help_entries(page, "Options"):
        words = entry.split("  ")[0].replace(",", " ").replace(" / ", " ").split()
        flags = [word for word in words if word.startswith("-")]
        about = {"takes_value": flags != words} | _help_notes(entry)
        parameters |= dict.fromkeys(flags, about)
    return parameters


def _help_entries(page, title):
    section = re.search(rf"^{title}:\n((?: .*\n?)+)", page, re.MULTILINE)
    return re.findall(r"^  (\S.*(?:\n   .*)*)", section[1], re.MULTILINE) if section else []


def _help_notes(entry):
    default = re.search(r"\[default: (.*?)[];]", " ".join(entry.split()))
    return {"required": "required]" in entry, "default": default and default[1]}


def describe_api(instances):
    """The parameters of each public callable, by dotted name; None for any other attribute.

    `instances` supply the attributes that exist only once an object is made.
    """
    found = {}
    for name in afield.__all__:
        value = getattr(afield, name)
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        found[name] = _parameters(value) if callable(value) and not is_error else None
        if inspect.isclass(value):
            found |= {f"{name}.{key}": each for key, each in _members(value, instances).items()}
    return found


def _members(kind, instances):
    own = [base for base in kind.__mro__ if base.__module__.startswith("afield.")]
    names = {name for base in own for name in vars(base)}
    for each in (each for each in instances if type(each) is kind):
        names |= {*vars(each), *dict(getattr(each, "named_children", tuple)())}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    public = sorted(name for name in names if name == "__fspath__" or not name.startswith("_"))
    members = {name: getattr(kind, name, None) for name in public}
    return {
        name: _parameters(each) if inspect.isroutine(each) else None
        for name, each in members.items()
    }


def _parameters(function):
    found = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        name = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, each.name)
        has_default = each.default is not each.empty
        found[name] = {
            "required": not has_default and name == each.name,
            "default": repr(each.default) if has_default else None,
        }
        if each.kind.name in _POSITIONAL:
            found[name]["position"] = position
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            found[name]["by_keyword"] = True
    return found


def breaking_changes(old, new):
    """Each way in which a call that suited `old` could fail or mean something else under `new`.

    They are pairs of the name that changed and a description.
    """
    changes = [(name, "is gone") for name in old if name not in new]
    for name in (name for name in old if name in new and old[name] is not None):
        before, after = old[name], new[name] or {}
        for key, about in before.items():
            if key not in after:
                changes.append((key, f"is gone from {name}"))
                continue
            # What was required may become optional, with any default.
            free = ("required", "default") if about["required"] else ()
            changes += [
                (key, f"of {name} had {trait} {value} and now has {after[key].get(trait)}")
                for trait, value in about.items()
                if trait not in free and after[key].get(trait) != value
            ]
        added = (key for key in after if key not in before and after[key]["required"])
        changes += [(key, f"of {name} is new and required") for key in added]
    return changes


def key_paths(document, prefix=""):
    """Every key of a JSON document, as a path in which [] stands for the items of a list."""
    if isinstance(document, list):
        return {path for item in document for path in key_paths(item, f"{prefix}[]")}
    paths = set()
    for key, value in document.items() if isinstance(document, dict) else ():
        paths |= {f"{prefix}/{key}", *key_paths(value, f"{prefix}/{key}")}
    return paths


def public_instances(run):
    """Objects of the public classes that set attributes in their constructors."""
    model = afield.load(run, device="cpu")
    return [model, afield.Method(model.module.backbone, afield.Task(2, 1))]
