"""From one table's rows to entries."""

import re
import sys
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from afield.data.catalogue import Columns, Entry
from afield.data.images.formats import has_image_suffix
from afield.data.names import NO_LABELS, Part, part_named, tidy, value_key
from afield.data.problems import Problem, counted
from afield.data.readers.labels import has_several, is_placeholder
from afield.data.readers.manifests.cells import (
    Reader,
    data_rows,
    multi_label_columns,
    multi_label_reader,
    one_hot_columns,
    one_hot_reader,
    one_hot_with_label,
    overlap,
    read_cell,
    roboflow_columns,
    template_reader,
)
from afield.data.readers.manifests.columns import (
    dataset_column,
    find_columns,
    label_columns,
    names_domains_plainly,
    no_label_column,
    no_path_column,
    peeked,
)
from afield.data.readers.manifests.paths import Wanted, locate
from afield.data.readers.manifests.table import (
    COCO,
    COMPOUND,
    VOC,
    Manifest,
    NoLabelsError,
    Row,
    Source,
    check_size,
    row_error,
)
from afield.data.readers.patterns import selector
from afield.data.settings import NO_COLUMN, SKIP, DataSettings, pairs_of
from afield.errors import AfieldError, listing

_PLURALS = {"path": "paths", "label": "classes", "domain": "domains", "group": "groups"}
_PLURALS |= {"split": "the split"}
_NO_GROUP = {"anonymous", "anonymized", "anonymised", "anon", "unknown", "none", "na", "-"}
# A column such as `location` with more blanks than this is a note, not a list of domains.
_MOST_BLANK_DOMAINS = 0.05


@dataclass
class TableEntries:
    """A table's images. Their keys start from `root`; a domain is empty if the table has none."""

    source: Source
    kind: str
    root: Path
    entries: list[Entry]
    roles: dict[str, str]  # For each role that the table has, where it comes from, in words.
    numbers: Sequence[int]
    spare: list[str]  # The columns that have no role.
    problems: list[Problem] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # The keys of rows with a blank label.
    multi_label: bool = False
    label_columns: Sequence[str] = ()  # The names of its 0/1 columns, if it is multi-label.

    @property
    def reading(self) -> str:
        """Which columns were used."""
        return ", ".join(f"{_PLURALS[role]} from {where}" for role, where in self.roles.items())


def read_table(
    source: Source,
    table: Manifest,
    root: Path,
    settings: DataSettings,
    part: Part = Part.NONE,
    labelled: bool = True,
) -> TableEntries:
    """The entries of a table of paths. `part` is the one that the table's own name gives."""
    root = table.root or root
    found = read_entries(source, table, root, settings, labelled)
    entries = found.entries
    wanted = Wanted([e.key for e in entries], found.numbers, [e.part or part for e in entries])
    located = locate(source, wanted, root, settings)
    for place, key in enumerate(located.keys):
        if key != entries[place].key:
            entries[place] = entries[place]._replace(key=key)
    if located.searched:
        found.roles["path"] += " (matched by name to the files in and below the folder)"
    if count := len(found.skipped):
        with suppress(AfieldError):  # They need not have been downloaded.
            others = Wanted(found.skipped, [0] * count, [part] * count)
            found.skipped = locate(source, others, root, settings).keys
    found.root = located.root
    found.problems += located.problems
    return found


def read_entries(
    source: Source, table: Manifest, root: Path, settings: DataSettings, labelled: bool = True
) -> TableEntries:
    """The entries of a table, with the paths as they were typed.

    Unless `labelled`, only paths and groups are read, and each entry carries its whole row.
    """
    readers, roles, spare, rows, label_names = _readers(source, table, root, settings, labelled)
    blanks: list[int] = []
    names = [] if labelled else _distinct_names(table.header)
    found = TableEntries(source, table.kind, root, [], roles, numbers := array("q"), spare)
    parts = {
        value_key(old): new for old, new in pairs_of("split_names", settings.split_names).items()
    }
    is_selected, size = selector(settings), 0
    for row in rows:
        cells = {role: read(row) for role, read in readers.items()}
        size += sum(map(len, cells.values() if labelled else row.cells)) + len(names)
        check_size(source, size=size)
        if not cells["path"] and not labelled and not isinstance(source, Path):
            cells["path"] = f"data[{row.number}]"  # It will be reported as unreadable.
        if not cells["path"]:
            raise row_error(source, row.number, "the path is empty. Fill it in, or remove the row.")
        if cells.get("label") == "" and not settings.blank_label:
            if not is_selected(cells["path"]):
                continue
            blanks.append(row.number)
            if not part_named(parts.get(value_key(split := cells.get("split", "")), split)):
                cells["split"] = ""  # The row may yet be left out.
        part = _part(source, row, cells["split"], parts) if cells.get("split") else Part.NONE
        domain, label = sys.intern(cells.get("domain", "")), sys.intern(cells.get("label", ""))
        # Merging two groups by mistake is cheap; splitting one leaks. pandas writes 12 as 12.0.
        group = cells.get("group", "").casefold().removesuffix(".0")
        group = "" if group in _NO_GROUP or is_placeholder(group) else group
        whole = None if labelled else _whole_row(names, row)
        found.entries.append(Entry(domain, label, cells["path"], part, group, whole))
        numbers.append(row.number)
    found.label_columns = label_names
    found.multi_label = bool(label_names) or has_several({e.label for e in found.entries}, settings)
    if blanks:
        _settle_blank_labels(found, table, blanks[0])
    if not found.entries:
        if found.skipped:
            raise NoLabelsError(f"{source} gives no image a label. Export it once they have some.")
        raise AfieldError(f"{source} has a header but lists no images. Add a row per image.")
    if "domain" in roles:
        _settle_blank_domains(found, settings)
    if table.guessed_encoding:
        found.problems.append(_encoding_note(found, table.guessed_encoding))
    return found


def _encoding_note(found: TableEntries, encoding: str) -> Problem:
    """Names with non-ASCII letters come first: they show whether the guess is right."""
    shown = []
    for noun, field_name in (("classes", "label"), ("domains", "domain")):
        names = {getattr(entry, field_name) for entry in found.entries} - {""}
        if names:
            shown.append(f"the {noun} {listing(sorted(names, key=lambda n: (n.isascii(), n)))}")
    message = (
        f"{found.source} is not Unicode, and is read as {encoding}. That gives "
        f"{' and '.join(shown) or f'the path {found.entries[0].key}'}. If the text is wrong, name "
        "the encoding, as in data.encoding=cp1250, or data.encoding=utf-8 if only a few bytes are "
        "damaged; or save the file as UTF-8."
    )
    return Problem("encoding", str(found.source), message)


def _distinct_names(header: Row) -> list[str]:
    """A header, with a name of its own for each column that is blank or repeated."""
    names: dict[str, None] = {}
    for position, name in enumerate(map(str.strip, header.cells), 1):
        while not name or name in names:
            name = f"{name or 'column'}_{position}"
        names[name] = None
    return list(names)


def _whole_row(names: list[str], row: Row) -> Columns:
    cells = ["" if cell == COMPOUND else cell for cell in row.cells] + [""] * len(names)
    return Columns(zip(names, cells, strict=False))


def _path_reader(
    source: Source, table: Manifest, columns: dict[str, int], root: Path, settings: DataSettings
) -> Reader:
    """A function from a row to its path as typed."""
    if settings.path_template:
        return template_reader(source, table.header, settings.path_template)
    if "path" not in columns:
        raise no_path_column(source, table.header, root)
    return lambda row: read_cell(source, row, "path", columns["path"])


def _readers(
    source: Source, table: Manifest, root: Path, settings: DataSettings, labelled: bool
) -> tuple[dict[str, Reader], dict[str, str], list[str], Iterable[Row], list[str]]:
    """By role, what reads its value, and the same in words; the other columns; and the rows.

    Last come the names of the 0/1 columns of a multi-label table.
    """
    label_names = []
    header = table.header
    head, every = peeked(data_rows(source, table))
    rows: Iterable[Row] = every
    seeks_label = labelled and not settings.label_column and "label" not in settings.name_groups
    marks = roboflow_columns(source, header, head) if seeks_label else []
    if seeks_label:
        settings = _with_known_labels(source, table, settings)
    columns = {"path": 0} if marks else find_columns(source, header, settings, head, labelled)
    readers = {"path": _path_reader(source, table, columns, root, settings)}
    roles = {"path": f"'{settings.path_template}'"} if settings.path_template else {}
    if labelled and settings.label_column:
        marks = label_columns(source, header, settings)
    elif seeks_label and not marks:
        if "label" in columns:
            marks = one_hot_with_label(header, head, columns)
        elif rows := list(rows):
            marks = one_hot_columns(header, rows, columns)
            if settings.multi_label != "never" and (not marks or overlap(rows, marks)):
                marks = multi_label_columns(header, rows, columns) or marks
            if not marks:
                raise no_label_column(source, header, rows, columns)
    columns = {role: position for role, position in columns.items() if position not in marks}
    if not labelled and "group" in columns:  # An odd cell there is no reason not to predict.
        readers["group"] = lambda row: tidy(row.cell(columns["group"]).strip(COMPOUND))
    is_of_ids = not any(has_image_suffix(cell.strip()) for row in head for cell in row.cells)
    if labelled and "domain" not in columns and not settings.domain_column and is_of_ids:
        columns |= dataset_column(header, head, columns)
    for role in _PLURALS:
        if role in columns:
            readers.setdefault(role, partial(read_cell, source, role=role, position=columns[role]))
            roles.setdefault(role, table.name_of(columns[role]))
        elif role == "label" and marks:
            several = multi_label_reader(source, header, rows := list(rows), marks, settings)
            label_names = [tidy(header.cell(position)) for position in marks if several]
            readers[role] = several or one_hot_reader(source, header, marks)
            kind = "the 0/1 columns" if several else "the one-hot columns"
            roles[role] = f"{kind} {listing(map(table.name_of, marks), 5)}"
    # `assess` and its labelling page write these two columns, which hold no domains.
    own = (i for i, name in enumerate(header.cells) if name in ("purpose", "status"))
    used = {*columns.values(), *marks, *own}
    spare = [table.name_of(i) for i, n in enumerate(header.cells) if n.strip() and i not in used]
    return readers, roles, spare, rows, label_names


def _with_known_labels(source: Source, table: Manifest, settings: DataSettings) -> DataSettings:
    """The settings with the column of labels, where an export says which it is."""
    if len(table.annotations) > 1:
        names = listing(f"'{name:.40}'" for name in table.annotations)
        cause = f"{names} could each be the label. Choose with data.label_column=NAME."
        raise row_error(source, table.header.number, cause)
    return replace(settings, label_column=table.annotations[0]) if table.annotations else settings


def _part(source: Source, row: Row, cell: str, names: dict[str, str]) -> Part:
    if part := part_named(names.get(value_key(cell), cell) if names else cell):
        return part
    example = "0=train,1=val" if re.fullmatch(r"[01](\.0)?", cell) else f"'{cell}=val'"
    cause = (
        f"the split '{cell}' is not train, val or test. Say what the values mean, as in "
        f"data.split_names={example}, or ignore the column with data.split_column={NO_COLUMN}"
    )
    raise row_error(source, row.number, cause)


def _blank(source: Source, number: int, role: str) -> AfieldError:
    noun = "class" if role == "label" else role
    cause = (
        f"the {role} is empty. Leave out such rows with data.blank_{role}={SKIP}, or give them "
        f"a {noun} with data.blank_{role}=NAME."
    )
    if role == "domain":
        cause += f" If the column holds no domains, set data.domain_column={NO_COLUMN}"
    return row_error(source, number, cause)


def _settle_blank_labels(found: TableEntries, table: Manifest, first: int) -> None:
    """Among several labels, a blank is none of them, unless the format lists unlabelled images."""
    entries = found.entries
    # In the tables of afield's own labelling page and sheet, a blank is an image without an answer.
    is_own = "purpose" in table.header.cells or table.header.cells[1:3] == ["label", "status"]
    skips = table.skips_blanks or (found.multi_label and is_own)
    if found.multi_label and (not skips or table.kind in (COCO, VOC)):
        found.entries = [entry._replace(label=entry.label or NO_LABELS) for entry in entries]
    elif skips:
        found.skipped += [entry.key for entry in entries if not entry.label]
        found.numbers = [n for n, entry in zip(found.numbers, entries, strict=True) if entry.label]
        found.entries = [entry for entry in entries if entry.label]
    else:
        raise _blank(found.source, first, "label")


def _settle_blank_domains(found: TableEntries, settings: DataSettings) -> None:
    entries, fill, column = found.entries, settings.blank_domain, found.roles["domain"]
    blank = [place for place, entry in enumerate(entries) if not entry.domain]
    if not blank:
        return
    is_guess = not settings.domain_column and not names_domains_plainly(column)
    if fill == SKIP and len(blank) < len(entries):
        found.numbers = [n for n, entry in zip(found.numbers, entries, strict=True) if entry.domain]
        found.entries = [entry for entry in entries if entry.domain]
        found.roles["domain"] += f" (without the {counted(len(blank), 'row')} where it is blank)"
    elif fill and fill != SKIP:
        found.entries = [entry._replace(domain=entry.domain or fill) for entry in entries]
    elif is_guess and len(blank) > _MOST_BLANK_DOMAINS * len(entries):
        found.entries = [entry._replace(domain="") for entry in entries]
        del found.roles["domain"]
        message = (
            f"{found.source}: the column {column} is blank in {counted(len(blank), 'row')} of "
            f"{len(entries):,}, so it is not used for domains. To use it, set data.blank_domain "
            f"to {SKIP} or to a name for those rows; to confirm, set data.domain_column={NO_COLUMN}"
        )
        found.problems.append(Problem("ignored_column", str(found.source), message))
    else:
        raise _blank(found.source, found.numbers[blank[0]], "domain")
