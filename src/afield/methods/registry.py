"""Finding a method's class by name, by file, or among installed packages."""

import hashlib
import importlib
import importlib.util
import logging
import sys
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afield.errors import AfieldError, first_line, unknown_name
from afield.methods.built_in import BUILT_IN

if TYPE_CHECKING:
    from afield.methods.contract import Method

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "afield.methods"


def installed_methods() -> dict[str, str]:
    """Methods that other packages offer, with where they are. Nothing is imported."""
    return {
        name: entry.value for name, entry in _offered(*sys.path).items() if name not in BUILT_IN
    }


@cache
def _offered(*path: str) -> dict[str, EntryPoint]:
    """Read once for each search path, since a sweep finds its method for every run."""
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def built_in_method(name: str) -> "type[Method]":
    return getattr(importlib.import_module(f"afield.methods.{name}"), BUILT_IN[name].class_name)


def find_method(method: "str | type[Method]") -> "type[Method]":
    """The class for a built-in name, an entry point's name, `FILE.py:Class`, or a class."""
    if not isinstance(method, str):
        return _checked(method, getattr(method, "__name__", repr(method)))
    entry = _offered(*sys.path).get(method)
    if method.lower() in BUILT_IN:
        if entry is not None:
            log.warning(f"The built-in method '{method}' is used, not {entry.value} of that name.")
        return built_in_method(method.lower())
    file, colon, class_name = method.rpartition(":")
    if colon and file.endswith(".py"):
        return _checked(_from_file(Path(file).expanduser(), class_name), method)
    if method.endswith(".py"):
        raise AfieldError(f"Name the class as well as the file: --method {method}:MyMethod.")
    if entry is not None:
        try:
            return _checked(entry.load(), method)
        except (ImportError, AttributeError) as error:
            raise AfieldError(
                f"Cannot import the method '{method}': {first_line(error)}."
            ) from error
    raise unknown_name("method", method, [*BUILT_IN, *installed_methods()])


def built_in_name(method: "type[Method]") -> str | None:
    """The name of a built-in method's class; None for anyone else's."""
    name = method.__module__.removeprefix("afield.methods.")
    return name if name != method.__module__ and name in BUILT_IN else None


def _from_file(path: Path, class_name: str) -> Any:
    if not path.is_file():
        raise AfieldError(f"The method's file {path} does not exist.")
    name = "afield_method_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    spec: Any = importlib.util.spec_from_file_location(name, path)
    # Dataclasses look their module up by name while the file runs.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # The user's code may raise anything.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise AfieldError(f"Cannot import the method's file {path}. {cause}.") from error
    if not hasattr(module, class_name):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == name
        ]
        raise unknown_name(f"class in {path}:", class_name, own)
    return getattr(module, class_name)


def _checked(candidate: Any, name: str) -> "type[Method]":
    from afield.methods.contract import Method

    if not (isinstance(candidate, type) and issubclass(candidate, Method)):
        raise AfieldError(f"The method {name} must be a subclass of afield.Method.")
    if candidate.updates is Method.updates:
        raise AfieldError(f"The method {name} states no loss: give it `updates(self, batch)`.")
    return candidate
