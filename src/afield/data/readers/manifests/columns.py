"""Finding a manifest's header, and which column holds what."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from afield.data.images.formats import has_image_suffix
from afield.data.names import name_key, part_named
from afield.data.readers.manifests.table import Manifest, Row, row_error
from afield.data.settings import DataSettings
from afield.errors import AfieldError, listing, unknown_name

NO_COLUMN = "-"
HEADER_WITHIN = 50
_REQUIRED = ("path", "label")

# Column names for each role, in order of priority. Those in one string rank equally.
_TIERS = {
    "path": (
        "path",
        "filepath imagepath imgpath imagefilepath relativepath relpath fullpath pathname",
        "filename imagefilename imagefile imgfile fname",
        "file image img imagename imgname",
        "picture photo files images paths filenames",
    ),
    "label": (
        "label",
        "classname labelname categoryname",
        "class classlabel category labels classes",
        "target diagnosis species dx",
        "classid labelid categoryid classindex classidx y",
    ),
    "domain": (
        "domain",
        "domainname domains environment env",
        "site sitename hospital center centre institution location source camera scanner style",
        "domainid siteid hospitalid centerid centreid locationid cameraid scannerid",
    ),
    "group": (
        "group",
        "groupid groupname groups",
        "patient patientid subject subjectid",
        "burst burstid sequence sequenceid seqid video videoid slide slideid lesionid caseid",
    ),
    "split": ("split", "subset partition splitname datasplit", "set"),
}


def find_columns(path: Path, header: Row, settings: DataSettings) -> dict[str, int]:
    """The position of the column for each role that the header has one for."""
    columns = {}
    for role, found in _candidates(header.cells, settings).items():
        if len(found) > 1:
            names = listing(f"'{header.cells[i].strip()}' (column {i + 1})" for i in found)
            cause = f"{names} could each be the {role}. Choose with data.{role}_column=NAME."
            raise row_error(path, header.number, cause)
        if found:
            columns[role] = found[0]
            continue
        names_here = [cell.strip() for cell in header.cells if cell.strip()]
        if (wanted := _wanted(role, settings)) not in (None, NO_COLUMN):
            raise row_error(path, header.number, str(unknown_name("column", wanted, names_here)))
        if role in _REQUIRED:
            cause = (
                f"no column is known to hold the {role}. The columns are: "
                f"{listing(f'{name:.40}' for name in names_here)}. "
                f"Name it with --set data.{role}_column=NAME."
            )
            raise row_error(path, header.number, cause)
    return columns


def first_rows(rows: Iterable[Row]) -> tuple[list[Row], Iterator[Row]]:
    """The rows among which a header may be, and the others. Empty rows are dropped."""
    filled = (row for row in rows if any(map(str.strip, row.cells)))
    return list(islice(filled, HEADER_WITHIN)), filled


def header_score(cells: list[str], settings: DataSettings) -> int:
    """How many roles a row names, or 0 if it lacks the path or the label."""
    found = _candidates(cells, settings)
    return sum(map(bool, found.values())) if all(found[role] for role in _REQUIRED) else 0


def find_table(path: Path, rows: Iterable[Row], settings: DataSettings) -> Manifest:
    """The table below any title rows. Without a header, the columns are path, label[, domain]."""
    head, rest = first_rows(rows)
    if not head:
        raise AfieldError(f"{path} is empty. A manifest has the columns path, label and domain.")
    start = next((i for i, row in enumerate(head) if any(map(_is_image, row.cells))), len(head))
    above = head[:start]
    scores = [header_score(row.cells, settings) for row in above]
    if any(scores):
        position = scores.index(max(scores))
    elif start == len(head) or any(_width(row) >= max(_width(head[start]), 2) for row in above):
        # A header with unknown names: `find_columns` will say which one is missing.
        position = max(range(len(above)), key=lambda i: _width(above[i]))
    else:
        return Manifest(_assumed_header(path, head[start]), chain(head[start:], rest))
    return Manifest(head[position], chain(head[position + 1 :], rest))


def _assumed_header(path: Path, first: Row) -> Row:
    if not _is_image(first.cells[0]) or not 2 <= _width(first) <= 3:
        cause = (
            "there is no header, and the row is not `path, label` or `path, label, domain`. "
            "Add a first row that names the columns."
        )
        raise row_error(path, first.number, cause)
    if _width(first) == 2:
        return Row(first.number, ["path", "label"])
    image, second, third = (cell.strip() for cell in first.cells[:3])
    folders = [name_key(name) for name in re.split(r"[/\\]", image)[:-1]]
    if folders[-2:] == [name_key(second), name_key(third)] and second != third:
        return Row(first.number, ["path", "domain", "label"])
    return Row(first.number, ["path", "label", "split" if part_named(third) else "domain"])


def _is_image(cell: str) -> bool:
    return has_image_suffix(cell.strip())


def _width(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _wanted(role: str, settings: DataSettings) -> str | None:
    return getattr(settings, f"{role}_column")


def _key(name: str) -> str:
    return re.sub(r"\W", "", name_key(name)) or name.strip()


def _candidates(cells: list[str], settings: DataSettings) -> dict[str, list[int]]:
    keys = [_key(cell) for cell in cells]
    named = {role: name for role in _TIERS if (name := _wanted(role, settings))}
    taken = set(map(_key, named.values()))
    found: dict[str, list[int]] = {}
    for role, tiers in _TIERS.items():
        if named.get(role) == NO_COLUMN:
            found[role] = []
        elif role in named:
            exact = [i for i, cell in enumerate(cells) if cell.strip() == named[role]]
            found[role] = exact or [i for i, key in enumerate(keys) if key == _key(named[role])]
        else:
            choices = (set(tier.split()) - taken for tier in tiers)
            matches = ([i for i, key in enumerate(keys) if key in names] for names in choices)
            found[role] = next(filter(None, matches), [])
    return found
