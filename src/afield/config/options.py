"""Typed settings: declaring them as dataclass fields, and filling them from what users type."""

import dataclasses
import functools
import math
import numbers
import operator
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import numpy as np

from afield.config.sizes import ImageSize, parse_size
from afield.errors import AfieldError, unknown_name

Section = TypeVar("Section")
Search = Callable[[np.random.RandomState], Any]
Assignments = Mapping[str, Any] | Iterable[str] | None

_type_hints: Any = functools.cache(typing.get_type_hints)

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_WITHIN = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
# Lists of OLD=NEW, which Python and TOML may give as a mapping.
_SETTINGS_OF_PAIRS = ("data.rename", "data.split_names")


def setting(
    default: Any,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    search: Search | None = None,
    search_name: str | None = None,
    affects_result: bool = True,
) -> Any:
    """Declare a field of a settings dataclass, with its default, help text and valid range.

    `search` draws a value for a random search, from a generator seeded by the field's name, or by
    `search_name` where DomainBed calls it otherwise. A setting with `affects_result=False` may
    change between the start of a run and its resumption.
    """
    limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    return dataclasses.field(
        default=default,
        metadata={
            "help": help,
            "limits": {word: limit for word, limit in limits.items() if limit is not None},
            "search": search,
            "search_name": search_name,
            "affects_result": affects_result,
        },
    )


def build_section(section: type[Section], prefix: str, values: Mapping[str, Any]) -> Section:
    """Make the dataclass `section` from values that may be text, checking names and ranges."""
    fields = {field.name: field for field in dataclasses.fields(section)}  # type: ignore[arg-type]
    hints = _type_hints(section)
    converted = {}
    for name, value in values.items():
        key = f"{prefix}.{name}"
        if name not in fields:
            raise unknown_name("setting", key, [f"{prefix}.{valid}" for valid in fields])
        converted[name] = _convert(key, value, hints[name])
        _check_limits(key, converted[name], fields[name].metadata.get("limits", {}))
    return section(**converted)


def is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none"))


def _convert(key: str, value: Any, hint: Any) -> Any:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        if is_unset(value):
            return None
        if hint == ImageSize | None:
            return parse_size(value, f"Setting {key}")
        return _convert(key, value, members[0])
    if origin is Literal:
        word = str(value).strip().lower()
        if word not in members:
            raise unknown_name(key, value, members)
        return word
    if origin is tuple:
        if isinstance(value, str):
            text = value.strip()
            text = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
            value = [part for part in text.split(",") if part.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(key, item, members[0]) for item in items)
    if hint not in _WANTED:
        return value
    try:
        return _scalar(value, hint)
    except (ValueError, KeyError, OverflowError):
        raise AfieldError(f"Setting {key} must be {_WANTED[hint]}, not {value!r}.") from None


def _scalar(value: Any, kind: type) -> Any:
    if kind is bool:
        return _TRUTH[str(value).strip().lower()]
    if kind is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if type(value) is int:  # A name that happens to be a number, typed without quotes.
            return str(value)
        raise ValueError(value)
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError(value)
    if kind is int and str(value).strip().isdecimal():
        return int(str(value))
    number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(value)
    return kind(number)


def _check_limits(key: str, value: Any, limits: Mapping[str, float]) -> None:
    for number in value if isinstance(value, tuple) else [value]:
        if number is None or all(_WITHIN[word](number, limit) for word, limit in limits.items()):
            continue
        allowed = " and ".join(f"{word} {limit:.10g}" for word, limit in limits.items())
        raise AfieldError(f"Setting {key} must be {allowed}, not {number}.")


def parse_assignments(assignments: Assignments) -> dict[str, Any]:
    """Flatten `["a.b=1"]`, `{"a.b": 1}` or `{"a": {"b": 1}}` to values under dotted keys."""
    flat: dict[str, Any] = {}
    if isinstance(assignments, Mapping):
        for key, value in assignments.items():
            if isinstance(value, Mapping) and key in _SETTINGS_OF_PAIRS:
                flat[key] = [f"{old}={new}" for old, new in value.items()]
            elif isinstance(value, Mapping):
                flat |= parse_assignments({f"{key}.{name}": item for name, item in value.items()})
            else:
                flat[str(key)] = value
        return flat
    for text in [assignments] if isinstance(assignments, str) else assignments or ():
        key, equals, value = (part.strip() for part in text.partition("="))
        if not key or not equals:
            raise AfieldError(f"Cannot read the setting '{text}'. Write it as section.key=value.")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        flat[key] = value[1:-1] if quoted else value
    return flat
