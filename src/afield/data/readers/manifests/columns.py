"""Which of a manifest's columns holds what."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from afield.data.images.formats import has_image_suffix
from afield.data.names import name_key, part_within
from afield.data.readers.manifests.table import NoLabelsError, Row, Source, row_error
from afield.data.readers.patterns import name_pattern_advice
from afield.data.readers.walk import example_image
from afield.data.settings import NO_COLUMN, DataSettings
from afield.errors import AfieldError, listing, unknown_name

_PEEKED_ROWS = 1000
_PREDICTED = re.compile(r"predict|(?<![a-z])preds?(?![a-z])", re.IGNORECASE)
_IDS = (
    "{}id {}no {}nr {}num {}number {}uid {}uuid {}key {}identifier {}idx {}index {}hash {}ref "
    "{}ids id{} anon{}id anonymized{}id anonymised{}id"
)
_NAMES = _IDS + " {} {}code {}name {}mrn"
_FILES = _NAMES + " {}file {}filename {}path source{}"


def _ids_of(nouns: str, forms: str = _NAMES) -> str:
    """The names that a column of such things' ids may have."""
    return " ".join(form.format(noun) for noun in nouns.split() for form in forms.split())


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
        "classid labelid categoryid classindex classidx",
        "y",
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
        _ids_of("patient subject participant person individual donor volunteer")
        + " patients subjects mrn medicalrecordnumber nhsnumber hospitalnumber"
        + " pid patid ptid subjid patientenid "
        + _ids_of("animal mouse rat cow plant", _IDS),
        _ids_of("slide wsi accession video clip recording burst", _FILES)
        + " sequence sequenceid seqid studyinstanceuid studyuid "
        + _ids_of("case lesion specimen exam", _IDS),
        "studyid seriesid seriesuid seriesinstanceuid scanid visitid encounterid eyeid volumeid"
        " sceneid trackid observationid captureid parentimage sourceimage originalimage",
    ),
    "split": ("split", "subset partition splitname datasplit", "set"),
}
# Names that other tables have too. They count only where the path or the label has no better one.
_LAST_RESORT = {
    "path": ("imageid imgid imageindex isicid fileid", "imageurl imgurl url", "id idcode"),
    "label": ("finding findings findinglabels choice choices groundtruth",),
}


def peeked(rows: Iterable[Row]) -> tuple[list[Row], Iterator[Row]]:
    """The first rows, and all of them."""
    rows = iter(rows)
    head = list(islice(rows, _PEEKED_ROWS))
    return head, chain(head, rows)


def find_columns(
    source: Source,
    header: Row,
    settings: DataSettings,
    rows: Sequence[Row] = (),
    labelled: bool = True,
) -> dict[str, int]:
    """The position of the column for each role that has one. `rows` are the first few.

    Unlabelled images need only the path and the group.
    """
    columns = find_path_column(source, header, settings, rows)
    for role, found in _candidates(header.cells, settings).items():
        if role == "path" or not (labelled or role == "group"):
            continue
        if role == "group" and not settings.group_column:
            found = _group_column(header, found, rows, columns.get("label"))
        if role != "label" or not label_columns(source, header, settings):
            found = found or _last_resort(role, header.cells, settings)
            columns |= _only(source, header, role, found, settings)
    return columns


def find_path_column(
    source: Source, header: Row, settings: DataSettings, rows: Sequence[Row] = ()
) -> dict[str, int]:
    """Like `find_columns`, for the path alone. A column of file names needs no known name."""
    if settings.path_template:
        return {}
    found = _candidates(header.cells, settings)["path"]
    if not found and rows and not settings.path_column:
        cells = [[cell.strip() for cell in row.cells] for row in rows[:20]]
        with_images = [{i for i, c in enumerate(row) if has_image_suffix(c)} for row in cells]
        found = sorted(set.intersection(*with_images))
    found = found or _last_resort("path", header.cells, settings)
    return _only(source, header, "path", found, settings)


def label_columns(source: Source, header: Row, settings: DataSettings) -> list[int]:
    """The one-hot columns that `data.label_column` lists, if it names several."""
    wanted = settings.label_column or ""
    if "," not in wanted or _named(header.cells, wanted):
        return []
    return [position_of(source, header, name) for name in wanted.split(",") if name.strip()]


def likeliest_labels(names: Sequence[str]) -> tuple[str, ...]:
    """Of an export's annotated fields, those that may be the label. A model's come last."""
    names = [name for name in names if not _PREDICTED.search(name)] or names
    tiers = ("groundtruth", *_TIERS["label"], *_LAST_RESORT["label"])
    best = _first_match(tiers, list(map(_key, names)), set())
    return tuple(names[position] for position in best) or tuple(names)


def may_be_label(name: str, cells: Sequence[str]) -> bool:
    """Whether a column is named as labels are, or has no known role and a few recurring values."""
    roles = [role for role, found in _candidates([name], DataSettings()).items() if found]
    if roles or _first_match(_LAST_RESORT["label"], [_key(name)], set()):
        return roles in ([], ["label"])
    values = set(cells) - {""}
    return 1 < len(values) <= len(cells) / 2 and not any(map(has_image_suffix, values))


def dataset_column(header: Row, rows: Sequence[Row], taken: dict[str, int]) -> dict[str, int]:
    """A column `dataset` as the domains, unless it holds the split."""
    for position in set(_named(header.cells, "dataset")) - set(taken.values()):
        values = {row.cell(position) for row in rows}
        if not any(map(part_within, values)):
            return {"domain": position}
    return {}


def position_of(source: Source, header: Row, name: str) -> int:
    """The column that a setting names, or numbers from 1."""
    if not (found := _named(header.cells, name) or _numbered(header.cells, name)):
        raise row_error(source, header.number, str(unknown_name("column", name, _names(header))))
    return found[0]


def header_score(cells: list[str], settings: DataSettings) -> int:
    """How many roles a row names, or 0 if it lacks the path or the label."""
    found = _candidates(cells, settings, by_position=False)
    has_path = found["path"] or settings.path_template
    return sum(map(bool, found.values())) if has_path and found["label"] else 0


def has_known_name(cells: list[str]) -> bool:
    """Whether one of the cells is a usual name of a column of paths or labels."""
    tiers = [*_TIERS["path"], *_TIERS["label"][:3], *chain(*_LAST_RESORT.values())]
    return not set(" ".join(tiers).split()).isdisjoint(map(_key, cells))


def is_by_position(settings: DataSettings) -> bool:
    """Whether a setting gives a column's number."""
    numbered = any((_wanted(role, settings) or "").isdecimal() for role in _TIERS)
    return numbered or bool(re.search(r"\{\d+[:}]", settings.path_template or ""))


def names_domains_plainly(column: str) -> bool:
    """Whether a column's name can mean nothing but domains."""
    return _key(column) in " ".join(_TIERS["domain"][:2]).split()


def no_path_column(source: Source, header: Row, root: Path) -> AfieldError:
    """The error for a table in which no column has the paths."""
    example = example_image(root)
    cause = (
        f"no column is known to hold the path. The columns are: {listing(_names(header), 20)}. "
        "Name it with data.path_column=NAME, or by its position from 1 if that row is no header; "
        "or build the paths with data.path_template, in which {NAME} stands for a column's cell."
    )
    found = f" The images have paths like {example}." if example else ""
    if not isinstance(source, Path):
        found += " Only predicting? Pass that column alone, as in predict(table[NAME])."
    return row_error(source, header.number, cause + found)


def no_label_column(
    source: Source, header: Row, rows: Sequence[Row], taken: dict[str, int]
) -> AfieldError:
    """The error for a table in which no column has the labels. It offers those that could."""
    rows, choices = rows[:: len(rows) // _PEEKED_ROWS + 1], []
    for position, name in enumerate(header.cells):
        values = sorted({row.cell(position) for row in rows})
        if name.strip() and position not in taken.values() and 1 < len(values) < max(len(rows), 3):
            shown = listing((f"{value:.20}" or "blank" for value in values), 4)
            choices.append((len(values), f"'{name.strip():.40}' ({shown})"))
    cause = f"no column is known to hold the label. The columns are: {listing(_names(header), 20)}."
    if choices:
        likely = listing((text for _, text in sorted(choices)), 8)
        cause = (
            "no column is known to hold the label. Name it with data.label_column=NAME, or "
            f"several one-hot columns with data.label_column=A,B,C. It could be {likely}."
        )
    elif len(_names(header)) > len(taken):
        cause += " Name it with data.label_column=NAME."
    else:
        cause += " Add a column `label`."
    if "path" in taken:
        names = [Path(row.cell(taken["path"])).name for row in rows]
        cause += name_pattern_advice(names)
    return NoLabelsError(*row_error(source, header.number, cause).args)


def _group_column(
    header: Row, found: list[int], rows: Sequence[Row], label: int | None
) -> list[int]:
    """Of equally named columns, the one with the fewest groups, which leaks the least."""
    sizes = {}
    for position in found:
        name, cells = _key(header.cells[position]), [row.cell(position) for row in rows]
        values = set(cells) - {""}
        labels = [] if label is None else [row.cell(label) for row in rows]
        # `person` may be a class, and `study_id` a whole trial's; people may be the classes.
        is_flag = name in ("person", "studyid") and len(values) in (1, 2)
        is_label = 5 <= len(values) == len({*labels}) == len({*zip(cells, labels, strict=False)})
        if not is_flag and not (is_label and name.startswith(("person", "individual"))):
            sizes[position] = cells.count("") + (len(values) if len(values) > 1 else len(cells) + 1)
    return sorted(sizes, key=sizes.__getitem__)[:1]


def _only(
    source: Source, header: Row, role: str, found: list[int], settings: DataSettings
) -> dict[str, int]:
    if len(found) > 1:
        names = listing(f"'{header.cells[i].strip()}' (column {i + 1})" for i in found)
        cause = f"{names} could each be the {role}. Choose with data.{role}_column=NAME or NUMBER."
        raise row_error(source, header.number, cause)
    if not found and (wanted := _wanted(role, settings)) and wanted != NO_COLUMN:
        return {role: position_of(source, header, wanted)}
    return {role: found[0]} if found else {}


def _names(header: Row) -> list[str]:
    return [f"{cell.strip():.40}" for cell in header.cells if cell.strip()]


def _wanted(role: str, settings: DataSettings) -> str | None:
    return getattr(settings, f"{role}_column")


def _key(name: str) -> str:
    key = re.sub(r"\W", "", name_key(name))
    return key if len(key) > 1 else name_key(name.strip())  # `y]` is what is left of `size[x,y]`.


def _named(cells: list[str], name: str) -> list[int]:
    exact = [i for i, cell in enumerate(cells) if cell.strip() == name]
    return exact or [i for i, cell in enumerate(cells) if _key(cell) == _key(name)]


def _numbered(cells: list[str], name: str) -> list[int]:
    return [i for i in range(len(cells)) if str(i + 1) == name.strip()]


def _first_match(tiers: Iterable[str], keys: list[str], taken: set[int]) -> list[int]:
    choices = (set(tier.split()) for tier in tiers)
    matches = ([i for i, k in enumerate(keys) if k in c and i not in taken] for c in choices)
    return next(filter(None, matches), [])


def _last_resort(role: str, cells: list[str], settings: DataSettings) -> list[int]:
    if _wanted(role, settings) or role in settings.name_groups:
        return []
    taken = set(chain(*_candidates(cells, settings).values()))
    return _first_match(_LAST_RESORT.get(role, ()), list(map(_key, cells)), taken)


def _candidates(
    cells: list[str], settings: DataSettings, by_position: bool = True
) -> dict[str, list[int]]:
    named: dict[str, list[int]] = {}
    for role in _TIERS:
        if (name := _wanted(role, settings)) == NO_COLUMN:
            named[role] = []
        elif name:
            named[role] = _named(cells, name) or (_numbered(cells, name) if by_position else [])
    keys, taken = list(map(_key, cells)), set(chain(*named.values()))
    return {
        role: named[role] if role in named else _first_match(tiers, keys, taken)
        for role, tiers in _TIERS.items()
    }
