"""Patterns over paths: `data.include`, `data.exclude` and `data.name_pattern`."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Sequence
from posixpath import basename, splitext

from afield.data.catalogue import Entry
from afield.data.names import tidy
from afield.data.problems import Problem, counted
from afield.data.readers.listing import Listing
from afield.data.settings import DataSettings
from afield.errors import AfieldError, listing

# From `red_fox_12`, `cat.3` or `dog (7)`.
_NAME_THEN_NUMBER = r"^(\D+?)[\W_]*\d"


def selector(settings: DataSettings) -> Callable[[str], bool]:
    """A test of whether a path, with forward slashes, is included and not excluded."""
    if not settings.include and not settings.exclude:
        return lambda path: True
    include, exclude = _matcher(settings.include or ("*",)), _matcher(settings.exclude)
    return lambda path: include(path) and not exclude(path)


def select(found: Listing, where: object, settings: DataSettings) -> None:
    """Apply `data.include` and `data.exclude` to a listing of files, in place."""
    is_selected, before = selector(settings), found.entries
    found.entries = [entry for entry in before if is_selected(entry.key)]
    if before and not found.entries:
        raise nothing_selected(where, before[0].key, settings)
    if left_out := len(before) - len(found.entries):
        found.reading.append(f"{counted(left_out, 'row')} left out by pattern")


def nothing_selected(where: object, example: str, settings: DataSettings) -> AfieldError:
    """The error for patterns that leave no image."""
    given = [
        f"data.{n}={','.join(p)}" for n in ("include", "exclude") if (p := getattr(settings, n))
    ]
    return AfieldError(
        f"{listing(given)} leaves no image of {where}. A pattern matches whole names of files or "
        f"folders in a path such as {example}, and * stands for any text."
    )


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A pattern matches a run of whole names anywhere in a path, in any case."""
    if not patterns:
        return lambda path: False
    cleaned = (p.strip().replace("\\", "/").removeprefix("./").strip("/") for p in patterns)
    globs = (f"*/{_folded(pattern).removeprefix('**/')}/*" for pattern in cleaned)
    expression = re.compile("|".join(map(fnmatch.translate, globs)))
    return lambda path: bool(expression.match(f"/{_folded(path)}/"))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def with_names_applied(
    entries: list[Entry], where: str, settings: DataSettings
) -> tuple[list[Entry], list[Problem]]:
    """The entries with the label, domain and group that `data.name_pattern` finds in each path."""
    matched, unmatched = [], []
    for entry in entries:
        if found := _named_in(entry.key, settings):
            matched.append(entry._replace(**found))  # type: ignore[arg-type]
        else:
            unmatched.append(_searched(entry.key, settings))
    if not matched:
        raise AfieldError(
            f"data.name_pattern matches no image of {where}. It is searched for in text such as "
            f"'{unmatched[0]}': the file's name without its extension, or, if the pattern has a "
            "slash, its path."
        )
    if not unmatched:
        return matched, []
    message = (
        f"{where}: left out {counted(len(unmatched), 'image')} that data.name_pattern does not "
        f"match, such as '{unmatched[0]}'. Widen the pattern to use them."
    )
    return matched, [Problem("unlabelled", where, message)]


def with_groups_applied(entries: list[Entry], settings: DataSettings) -> list[Entry]:
    """Unlabelled entries, all of them, with the group that `data.name_pattern` finds."""
    return [e._replace(group=_named_in(e.key, settings).get("group", e.group)) for e in entries]


def _searched(key: str, settings: DataSettings) -> str:
    return key if "/" in (settings.name_pattern or "") else splitext(basename(key))[0]


def _named_in(key: str, settings: DataSettings) -> dict[str, str]:
    """By role, what `data.name_pattern` finds in a path. Empty unless it finds them all."""
    match = re.search(settings.name_pattern or "", _searched(key, settings))
    groups = settings.name_groups
    found = {role: tidy(match[group] or "") for role, group in groups.items()} if match else {}
    return found if all(found.values()) else {}


def name_pattern_advice(names: Sequence[str]) -> str:
    """A sentence that offers `data.name_pattern`, if these file names start with classes."""
    matches = [re.search(_NAME_THEN_NUMBER, name) for name in names]
    labels = sorted({match[1] for match in matches if match})
    if sum(map(bool, matches)) < 0.9 * len(names) or not 2 <= len(labels) <= len(names) / 2:
        return ""
    return (
        f" If the file names hold the classes ({listing(labels, 4)}), "
        f"set data.name_pattern='{_NAME_THEN_NUMBER}'."
    )
