"""Patterns over paths: `data.include`, `data.exclude` and `data.name_pattern`."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from posixpath import basename, splitext

from afield.data.names import folded, tidy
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
    globs = (f"*/{folded(pattern).removeprefix('**/')}/*" for pattern in cleaned)
    expression = re.compile("|".join(map(fnmatch.translate, globs)))
    return lambda path: bool(expression.match(f"/{folded(path)}/"))


def apply_name_pattern(
    found: Listing, where: str, settings: DataSettings, labelled: bool = True
) -> None:
    """Set the label, domain and group that `data.name_pattern` finds in each path, in place.

    Unlabelled images take only the group, and stay if they do not match.
    """
    if not (roles := {r: g for r, g in settings.name_groups.items() if labelled or r == "group"}):
        return
    pattern = re.compile(settings.name_pattern or "")
    kept, unmatched = [], []
    for entry in found.entries:
        text = entry.key if "/" in pattern.pattern else splitext(basename(entry.key))[0]
        match = pattern.search(text)
        values = {role: tidy(match[group] or "") for role, group in roles.items()} if match else {}
        if (values and all(values.values())) or not labelled:
            kept.append(entry._replace(**values))  # type: ignore[arg-type]
        else:
            unmatched.append(text)
    if unmatched and not kept:
        raise AfieldError(
            f"data.name_pattern matches no image of {where}. It is searched for in text such as "
            f"'{unmatched[0]}': the file's name without its extension, or, if the pattern has a "
            "slash, its path."
        )
    found.entries = kept
    found.reading.append(f"the {listing(roles)} from each file's name")
    if "group" in roles:
        found.note_groups("names", "data.name_pattern")
    if unmatched:
        message = (
            f"{where}: left out {counted(len(unmatched), 'image')} that data.name_pattern does not "
            f"match, such as '{unmatched[0]}'. Widen the pattern to use them."
        )
        found.problems.append(Problem("unlabelled", where, message))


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
