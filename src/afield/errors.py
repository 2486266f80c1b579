"""`AfieldError`, and helpers for its messages."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# An environment variable, so that a command's worker processes inherit it.
_COMMAND_LINE = "AFIELD_COMMAND_LINE"
# A flag and the word after it; or a command in backticks, which stays as it is.
_FLAG = re.compile(r"`[^`]*`|(?<![^\s(])--(?!nproc)([a-z][a-z-]*+)(?![\w/=]|\.\w)(?: ([^\s,;)]+))?")
_SWITCHES = {"overwrite": "overwrite=True", "refit": "refit=True", "deep": "deep=True"}
_SWITCHES |= {"no-final": "final=False"}
_TAKE_A_NAME = ("method", "stylize", "device")


class AfieldError(Exception):
    """A wrong call or bad input. The message names the cause and the fix.

    Messages are written with flags. Outside the command line they show the matching keywords.
    """

    def __str__(self) -> str:
        message = super().__str__()
        return message if _COMMAND_LINE in os.environ else _FLAG.sub(_as_keyword, message)


def _as_keyword(match: re.Match[str]) -> str:
    flag, after = match[1], match[2] or ""
    if not flag:
        return match[0]
    keyword, value = flag.replace("-", "_"), after if after.endswith("...") else after.rstrip(".")
    end = after.removeprefix(value)
    if flag == "set" and "=" in value:
        key, _, value = value.partition("=")
        is_literal = re.fullmatch(r"true|false|\.\.\.|-?\d[\d.e-]*", value)
        return f'set={{"{key}": {value.capitalize() if is_literal else _quoted(value)}}}{end}'
    is_placeholder = re.match(r"[A-Z]{3}", value) and flag not in _SWITCHES
    if value and (is_placeholder or flag in _TAKE_A_NAME):
        return f"{keyword}={_quoted(value)}{end}"
    return _SWITCHES.get(flag, f"`{keyword}`") + (after and f" {after}")


def _quoted(value: str) -> str:
    return f'"{value}"'


@contextmanager
def command_line() -> Iterator[None]:
    """Within this block, errors name flags and not the keywords of Python's functions."""
    os.environ[_COMMAND_LINE] = "1"
    try:
        yield
    finally:
        os.environ.pop(_COMMAND_LINE, None)


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:limit])
    return shown if len(texts) <= limit else f"{shown} and {len(texts) - limit} more"


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> AfieldError:
    """The error for a name that is not among `valid`. It offers the nearest one."""
    choices = list(valid)
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5)
    message = f"Unknown {kind} '{name}'."
    if nearest:
        message += f" Did you mean '{by_lowercase[nearest[0]]}'?"
    if choices and (not nearest or len(choices) <= 12):
        message += f" Choose from: {listing(choices, 20)}."
    return AfieldError(message)


def missing_extra(purpose: str, package: str, extra: str) -> AfieldError:
    """The error for an optional dependency that is not installed."""
    return AfieldError(
        f"{purpose} needs {package}, part of afield's extra '{extra}'. Run: pip install {package}"
    )


def cannot_write(path: object, error: OSError) -> AfieldError:
    """The error for a file that cannot be written."""
    return AfieldError(
        f"Cannot write {path}: {error.strerror or error}. "
        "Check the path, its permissions and the free space."
    )


def require_known_format(path: object, version: int, newest: int) -> None:
    """Raise if a file has a newer format version than this release reads."""
    if version > newest:
        raise AfieldError(f"{path} was written by a newer afield. Upgrade to open it.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
