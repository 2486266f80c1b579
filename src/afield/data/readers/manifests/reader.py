"""Listing the images of one manifest, or of several that belong together."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from afield.data.catalogue import Entry
from afield.data.names import (
    SEVERAL,
    UNSURE,
    Part,
    common_folder,
    name_key,
    part_within,
    tidy,
    value_key,
    without_part,
)
from afield.data.problems import Problem, counted
from afield.data.readers.labels import is_placeholder
from afield.data.readers.layouts import find_class_roots
from afield.data.readers.listing import Listing
from afield.data.readers.manifests.entries import TableEntries, read_table
from afield.data.readers.manifests.formats import open_table
from afield.data.readers.manifests.table import PLAIN
from afield.data.readers.manifests.voc import VOC_FOLDER
from afield.data.readers.tree import tree_of_paths
from afield.data.settings import NO_COLUMN, DataSettings
from afield.data.stores import FileStore, Store
from afield.errors import listing

# Words in a table's name that say what it is, and not which domain it lists.
_FILLER = re.compile(
    r"(?<![^\W_])(annotations?|classes|coco|export|instances|kfold|labels?|list|manifest|metadata"
    r"|split)(?![^\W_])[\W_]*",
    re.IGNORECASE,
)
# The fraction of images whose label must go with their class folder. Chance gives up to a half.
_AGREEMENT = 0.6


def read_manifest(path: Path, settings: DataSettings, labelled: bool = True) -> Listing:
    """List the images that a table or a list names."""
    found = _read_file(path, settings, labelled)
    return listing_of(found, FileStore(str(found.root)), tidy(path.stem), settings, labelled)


def _read_file(path: Path, settings: DataSettings, labelled: bool = True) -> TableEntries:
    part = part_within(path.stem) or Part.NONE
    table = open_table(path, settings, every_column=not labelled)
    if list(table.header.cells[:3]) == ["path", "label", "status"]:
        # label.html and a site's export list the images that got no class, and say why.
        rows = list(table.rows)
        reasons = {"".join(row.cells[2:3]) for row in rows if not "".join(row.cells[1:2])}
        table = table._replace(rows=rows, skips_blanks=reasons <= {"skipped", "none of these"})
    return read_table(path, table, path.parent, settings, part, labelled)


def listing_of(
    found: TableEntries, store: Store, name: str, settings: DataSettings, labelled: bool
) -> Listing:
    """The listing of a single table. `name` is that of its domain, if it has no others."""
    reading = [f"{found.source} as {found.kind}: {found.reading}"]
    result = Listing(found.entries, store, reading, found.problems, found.skipped)
    result.multi_label = found.multi_label
    _note_groups(result, found)
    if "domain" in found.roles:
        result.entries, problems = merge_domain_spellings(str(found.source), result.entries)
        result.problems += problems
    else:
        result.entries = [entry._replace(domain=name) for entry in found.entries]
        if labelled:
            _find_domains(result, found, settings, is_expected=isinstance(found.source, Path))
    return result


def read_manifests(paths: Sequence[Path], settings: DataSettings) -> Listing:
    """List the images of several manifests, whose names give domains and parts."""
    tables = [_read_file(path, settings) for path in paths]
    absolute = [os.path.abspath(path) for path in paths]  # noqa: PTH100 (links are not followed)
    shared = Path(os.path.commonpath([Path(path).parent for path in absolute]))
    roots = {table.root for table in tables}
    root = roots.pop() if len(roots) == 1 else shared
    names = [Path(path).relative_to(shared) for path in absolute]
    return join_tables(tables, names, root, tidy(shared.name) or "all", settings)


def join_tables(
    tables: Sequence[TableEntries],
    names: Sequence[Path],
    root: Path,
    only_domain: str,
    settings: DataSettings,
    others: Sequence[Entry] = (),
) -> Listing:
    """One listing with keys from `root`. `others` are entries that no table lists.

    A table's name, such as `leeds/train.csv` or `leeds_val.txt`, gives the domain and the part
    of the rows that have none.
    """
    named = [_domain_and_part(name) for name in names]
    domains = {domain for domain, _ in named} | {entry.domain for entry in others}
    by_name = len(domains) > 1 and settings.domain_column != NO_COLUMN
    if others and len({entry.domain for entry in others}) == 1 and not any(d for d, _ in named):
        by_name, only_domain = False, others[0].domain
    has_parts = len({part for _, part in named} | {entry.part for entry in others}) > 1
    columns = sorted({name for table in tables for name in table.label_columns})
    result = Listing(list(others), FileStore(str(root)), [])
    for table, name, (domain, part) in zip(tables, names, named, strict=True):
        domain = (domain or (only_domain if part else tidy(name.stem))) if by_name else only_domain
        keys = keys_from(root, table, (entry.key for entry in table.entries))
        # A label that only the other tables have a column for is not known here.
        own = set(map(name_key, table.label_columns))
        lacking = "".join(SEVERAL + UNSURE + x for x in columns if own and name_key(x) not in own)
        result.entries += (
            Entry(
                e.domain or domain,
                e.label + lacking,
                key,
                e.part or Part(part * has_parts),
                e.group,
            )
            for e, key in zip(table.entries, keys, strict=True)
        )
        result.problems += table.problems
        result.multi_label |= table.multi_label
        result.skipped += keys_from(root, table, table.skipped)
        _note_groups(result, table)
    for kind, how in dict.fromkeys((table.kind, table.reading) for table in tables):
        alike = [table.source for table in tables if (table.kind, table.reading) == (kind, how)]
        result.reading.append(f"{listing(alike, 4)}{', each' * (len(alike) > 1)} as {kind}: {how}")
    lacks_domains = not any("domain" in table.roles for table in tables)
    if by_name and lacks_domains:
        result.reading.append("domains from the tables' names")
    if has_parts:
        result.reading.append("the split from the names of tables and folders")
    if lacks_domains and not by_name and not others:
        _find_domains(result, tables[0], settings, is_expected=False)
    else:
        result.entries, problems = merge_domain_spellings(str(root), result.entries)
        result.problems += problems
    return result


def keys_from(root: Path, table: TableEntries, keys: Iterable[str]) -> list[str]:
    """A table's paths as they read from `root`."""
    start = Path(os.path.relpath(table.root, root)).as_posix()
    inside = f"{root.absolute().as_posix()}/"
    return [posixpath.normpath(posixpath.join(start, key)).removeprefix(inside) for key in keys]


def _note_groups(found: Listing, table: TableEntries) -> None:
    if "group" not in table.roles:
        return
    column = f"the column {table.roles['group'].removeprefix('column ')}"
    if any(entry.group for entry in table.entries):
        found.note_groups("column", column)
    else:
        message = f"{table.source}: {column} is blank in every row, so it gives no groups."
        found.problems.append(Problem("blank_groups", str(table.source), message))


def _domain_and_part(name: Path) -> tuple[str, Part]:
    is_voc = name.parent.parts[-2:] == VOC_FOLDER
    steps = [*name.parent.parts[: -2 if is_voc else None], name.stem]
    part = next(filter(None, map(part_within, reversed(steps))), Part.NONE)
    words = (_FILLER.sub("", without_part(step)).strip(" ._-") for step in steps)
    return tidy("_".join(dict.fromkeys(filter(None, words)))), part


def _find_domains(
    found: Listing, table: TableEntries, settings: DataSettings, is_expected: bool
) -> None:
    """Take the domains from the paths. Failing that, warn if the table may have domains."""
    is_settled = settings.domain_column == NO_COLUMN or "domain" in settings.name_groups
    if is_settled or any(problem.kind == "ignored_column" for problem in found.problems):
        return
    if entries := domains_from_paths(found.entries):
        found.entries = entries
        if len({entry.domain for entry in entries}) > 1:
            found.reading.append("domains from the folders in the paths")
    elif table.kind in (PLAIN, "a DataFrame") and (table.spare or is_expected):
        fix = "If it has several, add a column `domain`."
        if table.spare:
            fix = f"If a column holds them ({listing(table.spare, 8)}), set data.domain_column."
        message = (
            f"No column of {table.source} is known to hold domains, so it is one domain, "
            f"'{found.entries[0].domain}'. {fix}"
        )
        found.problems.append(Problem("one_domain", str(table.source), message))


def merge_domain_spellings(path: str, entries: list[Entry]) -> tuple[list[Entry], list[Problem]]:
    """Merge 'Site A' and 'site a', and 1 and 1.0, or holding out one would train on the other."""
    spellings: dict[str, list[str]] = {}
    counts = Counter(entry.domain for entry in entries)
    for name in sorted(counts, key=lambda name: (name.endswith(".0"), -counts[name], name)):
        spellings.setdefault(value_key(name), []).append(name)
    merged = [names for names in spellings.values() if len(names) > 1]
    usual = {name: names[0] for names in merged for name in names[1:]}
    problems = [
        Problem(
            "merged_domain",
            path,
            f"{path}: {listing(map(repr, names))} are read as one domain, '{names[0]}'. "
            "If they are different domains, rename them.",
        )
        for names in merged
    ]
    problems += [
        Problem(
            "placeholder",
            path,
            f"{path}: '{name}' looks like a missing value, and is read as the domain of "
            f"{counted(counts[name], 'image')}. Correct those cells.",
        )
        for name in sorted(filter(is_placeholder, counts))
    ]
    entries = [e._replace(domain=usual[e.domain]) if e.domain in usual else e for e in entries]
    return entries, problems


def domains_from_paths(entries: list[Entry]) -> list[Entry] | None:
    """Take the domains from paths like `domain/class/image`, if the labels match the folders."""
    keys = [entry.key for entry in entries]
    start = len(common_folder(keys))
    class_roots = find_class_roots(tree_of_paths(key[start:] for key in keys), "auto")
    places = {
        folder.parts: (class_root, name_key(class_folder.name))
        for class_root in class_roots
        for class_folder in class_root.folder.children
        for folder in class_folder.descendants()
    }
    found = [place for key in keys if (place := places.get(tuple(key[start:].split("/")[:-1])))]
    pairs = Counter((name, e.label) for (_, name), e in zip(found, entries, strict=False))
    if len(found) < len(entries) or _agreement(pairs) < _AGREEMENT * len(entries):
        return None
    only_domain = tidy(Path(keys[0][:start]).name).strip(".")
    return [
        entry._replace(
            domain=class_root.domain or only_domain or entry.domain,
            part=entry.part or class_root.part,
        )
        for (class_root, _), entry in zip(found, entries, strict=True)
    ]


def _agreement(pairs: Counter[tuple[str, str]]) -> int:
    """How many images a one-to-one pairing of folder names and labels explains."""
    folders: set[str] = set()
    labels: set[str] = set()
    explained = 0
    for (folder, label), count in sorted(pairs.items(), key=lambda item: (-item[1], item[0])):
        if folder not in folders and label not in labels:
            folders.add(folder)
            labels.add(label)
            explained += count
    return explained
