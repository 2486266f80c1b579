"""Listing a folder of images, by its class folders or by the label tables in it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from afield.data.catalogue import Entry
from afield.data.images.formats import DICOM_SUFFIXES
from afield.data.names import Part, common_folder, name_key, part_named, tidy
from afield.data.problems import Problem, counted
from afield.data.readers.annotation_files import labels_from_boxes
from afield.data.readers.archives import is_archive
from afield.data.readers.label_tables import (
    LabelTable,
    choose_tables,
    find_tables,
    labels_by_file,
    unread_labels,
)
from afield.data.readers.labels import has_several
from afield.data.readers.layouts import (
    ClassRoot,
    find_class_roots,
    is_arrangement,
    is_numbered_source,
)
from afield.data.readers.listing import Listing
from afield.data.readers.manifests.reader import join_tables
from afield.data.readers.manifests.table import NoLabelsError
from afield.data.readers.masks import find_masks
from afield.data.readers.other_formats import commonest_refusal, refusal
from afield.data.readers.patterns import name_pattern_advice, nothing_selected, selector
from afield.data.readers.tree import Folder, read_tree
from afield.data.readers.unpacking import unpacked
from afield.data.settings import DataSettings
from afield.data.stores import FileStore
from afield.errors import AfieldError, listing

_DATA_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".npz")


def read_archives(
    archives: list[Path], settings: DataSettings, start: Path | None = None
) -> Listing:
    """List zip or tar files as the folder that they unpack to. `start` is the one they are in."""
    found = read_folder(unpacked(archives, start), settings, may_unpack=False)
    found.reading.insert(0, f"{listing(archives, 3)}, unpacked into afield's cache")
    return found


def read_folder(root: Path, settings: DataSettings, may_unpack: bool = True) -> Listing:
    """List `domain/class/image`, a layout that is close to it, or what the tables inside name."""
    problems: list[Problem] = []
    tree = read_tree(root, problems.append)
    if not tree.total and may_unpack:
        is_selected = selector(replace(settings, include=()))
        if archives := [root / p for p in tree.other_paths() if is_archive(p) and is_selected(p)]:
            return read_archives(archives, settings, root)
    tables = find_tables(root, tree) if settings.layout == "auto" else []
    notes = _leave_out_files(root, tree, settings, problems)
    if not tree.total:
        raise AfieldError(_why_nothing(root, tree, problems))
    if "label" in settings.name_groups:
        entries = [Entry(_only_domain(root), "", path, _part_of(path)) for path in tree.paths()]
        found = Listing(entries, FileStore(str(root)), [f"every image in {root}"])
    elif settings.layout == "auto" and (by_file := labels_by_file(root, tree)):
        found = _by_files(root, *by_file)
    else:
        found = _by_class_folders(root, tree, settings)
        labels = {entry.label for entry in found.entries} - {""}
        are_sources = bool(labels) and all(map(is_numbered_source, labels))
        are_accidental = settings.layout == "auto" and _are_accidental(found.entries)
        by_folder = [] if are_accidental or are_sources else found.entries
        try:
            chosen, unused = choose_tables(root, tree, tables, by_folder, settings)
        except NoLabelsError as error:
            unread = (problem.message for problem in islice(unread_labels(root, tree), 1))
            raise AfieldError(" ".join([str(error), *unread])) from error
        if chosen:
            found = _by_tables(root, tree, chosen, settings)
        elif (len(labels) < 2 or not by_folder) and (boxed := labels_from_boxes(root, tree)):
            found = _by_files(root, "annotated images, each with the classes of its boxes", boxed)
            found.multi_label = has_several(set(boxed.values()), settings)
        elif not found.entries or are_accidental:
            problems[:0] = unread_labels(root, tree)
            raise AfieldError(_why_nothing(root, tree, problems, sorted(labels)))
        elif settings.layout == "auto":
            found.problems += _doubtful_classes(root, labels, are_sources)
            taken = f" The folders {listing(sorted(labels), 3)} are taken for the classes."
            unused += unread_labels(root, tree)
            unused = [replace(each, message=each.message + taken) for each in unused]
        problems += unused
    found.problems[:0] = problems
    found.reading += notes
    return found


def _only_domain(root: Path) -> str:
    return tidy(root.resolve().name) or "all"


def _part_of(path: str) -> Part:
    return next(filter(None, map(part_named, path.split("/")[:-1])), Part.NONE)


def _by_files(root: Path, kind: str, labels: dict[str, str]) -> Listing:
    domain = _only_domain(root)
    entries = [Entry(domain, label, path, _part_of(path)) for path, label in labels.items()]
    if len({entry.part for entry in entries}) == 1:
        entries = [entry._replace(part=Part.NONE) for entry in entries]
    return Listing(entries, FileStore(str(root)), [f"{root} as {kind}"])


def _leave_out_files(
    root: Path, tree: Folder, settings: DataSettings, problems: list[Problem]
) -> list[str]:
    """Remove masks, what the patterns leave out, and converted DICOM files; and say so."""
    notes, example = [], next(tree.paths(), "")
    masks = set() if settings.keep_masks else find_masks(root, tree)
    if settings.include or settings.exclude:
        is_selected = selector(settings)
        notes.append(f"{counted(tree.keep(is_selected), 'file')} left out by pattern")
        if example and not tree.total:
            raise nothing_selected(root, example, settings)
        masks = set(filter(is_selected, masks))
    if masks and len(masks) < tree.total:
        notes.append(f"{counted(tree.keep(lambda path: path not in masks), 'mask')} left out")
        message = (
            f"{root}: left out {counted(len(masks), 'segmentation mask')}, such as {min(masks)}. "
            "If they are images to classify, set data.keep_masks=true."
        )
        problems.append(Problem("masks", str(root / min(masks)), message))
    if originals := _converted_dicoms(tree):
        count = tree.keep(lambda path: path not in originals)
        notes.append(f"{counted(count, 'DICOM file')} left out for a converted copy beside each")
    return notes


def _converted_dicoms(tree: Folder) -> set[str]:
    originals: set[str] = set()
    for folder in tree.descendants():
        names = [name.rpartition(".") for name in folder.images]
        if dicoms := [name for name in names if name[2].lower() in DICOM_SUFFIXES]:
            others = {stem for stem, _, suffix in names if suffix.lower() not in DICOM_SUFFIXES}
            originals.update(folder.prefix + "".join(n) for n in dicoms if n[0] in others)
    return originals


def _by_class_folders(root: Path, tree: Folder, settings: DataSettings) -> Listing:
    class_roots = find_class_roots(tree, settings.layout)
    if settings.layout == "auto":  # As in test/images, beside train/class/images.
        class_roots = [
            c for c in class_roots if not all(f.is_plain_images for f in c.folder.children)
        ]
    only_domain = _only_domain(root)
    entries = [
        Entry(class_root.domain or only_domain, _class_of(folder), path, class_root.part)
        for class_root in class_roots
        for folder in class_root.folder.children
        for path in folder.paths()
    ]
    found = Listing(entries, FileStore(str(root)), [])
    if entries:
        found.reading.append(
            f"{root} as {_shape(class_roots, next((e for e in entries if e.label), entries[0]))}"
        )
        if settings.layout == "auto":
            found.problems += _doubtful_layout(root, tree, class_roots)
        found.problems += _left_out(root, tree, class_roots)
        found.problems += _empty_folders(root, tree, class_roots)
    return found


def _class_of(folder: Folder) -> str:
    """FiftyOne exports the images that have no label into a folder of their own."""
    return "" if folder.name == "_unlabeled" else folder.name


def _shape(class_roots: list[ClassRoot], first: Entry) -> str:
    has_domains, has_parts = (
        any(getattr(c, name) for c in class_roots) for name in ("domain", "part")
    )
    what = "folders of classes within folders of domains" if has_domains else "folders of classes"
    domain = f" in the domain '{first.domain}'" if has_domains else ""
    split = ", with the split from the folders" if has_parts else ""
    return f"{what}{split}, so that {first.key} is of the class '{first.label}'{domain}"


def _by_tables(
    root: Path, tree: Folder, tables: list[LabelTable], settings: DataSettings
) -> Listing:
    """The tables' images, and those in class folders elsewhere, as when only `val` has a table."""
    listed = {key for table in tables for key in table.keys}
    covered = tuple({common_folder(table.keys) for table in tables})
    unlisted = [path for path in tree.paths() if path not in listed]
    tree.keep(lambda path: not path.startswith(covered))
    rest = _by_class_folders(root, tree, settings)
    classes = {name_key(entry.label) for table in tables for entry in table.found.entries}
    if classes.isdisjoint(name_key(label) for label in {entry.label for entry in rest.entries}):
        rest = Listing([], rest.store, [])
    names = [Path(table.found.source).relative_to(root) for table in tables]
    each = [table.found for table in tables]
    found = join_tables(each, names, root, _only_domain(root), settings, rest.entries)
    found.reading[:0] = rest.reading
    parts = [] if any(e.part for e in found.entries) else [_part_of(e.key) for e in found.entries]
    if all(parts) and len(set(parts)) > 1:
        found.entries = [e._replace(part=p) for e, p in zip(found.entries, parts, strict=True)]
        found.reading.append("the split from the folders")
    in_folders = {entry.key for entry in rest.entries}
    if unlisted := [path for path in unlisted if path not in in_folders]:
        message = (
            f"{root}: left out {counted(len(unlisted), 'image')} with no label in "
            f"{listing(names, 3)}, such as {unlisted[0]}. Add rows for them to use them."
        )
        found.problems.append(Problem("unlabelled", str(root / unlisted[0]), message))
    return found


def _are_accidental(entries: list[Entry]) -> bool:
    """Whether the classes are mostly `train`, `test` or `images`. One alone may be a vehicle."""
    counts = Counter(entry.label for entry in entries)
    suspects = list(filter(is_arrangement, counts))
    fraction = sum(map(counts.__getitem__, suspects)) / max(len(entries), 1)
    return fraction == 1 or (len(suspects) > 1 and fraction > 0.5)


def _doubtful_classes(root: Path, labels: set[str], are_sources: bool) -> Iterator[Problem]:
    usual = {"train", "valid"}  # A vehicle, and the opposite of invalid.
    suspects = sorted(n for n in labels if is_arrangement(n) and name_key(n) not in usual)
    if are_sources:
        message = (
            f"In {root}, {listing(sorted(labels), 3)} are read as classes, but seem to say where "
            "the images come from. If so, give a manifest that has the labels."
        )
        yield Problem("layout", str(root), message)
    elif suspects:
        message = (
            f"In {root}, {listing(suspects, 5)} is read as a class. If it is none, "
            f"set data.exclude={','.join(suspects[:5])}"
        )
        yield Problem("layout", str(root), message)


def _why_nothing(
    root: Path, tree: Folder, problems: list[Problem], classes: list[str] | None = None
) -> str:
    found = f"{root} holds no images."
    if classes:
        found = (
            f"{root} would be read as the classes {listing(classes, 5)}, which say how the files "
            "are kept and not what they show. If they are the classes, set data.layout=classes."
        )
    elif tree.total:
        found = f"{root} holds {counted(tree.total, 'image')}, but none inside a class folder."
    if causes := [problem.message for problem in problems if problem.kind != "masks"]:
        found += f" {causes[0]}"
    paths = islice(tree.paths(), 0, None, tree.total // 1000 + 1)
    if advice := name_pattern_advice([Path(path).name for path in paths]):
        return found + advice
    for name in tree.other_files:
        if name.lower().endswith(_DATA_SUFFIXES) or is_archive(name):
            return f"{found} If {root / name} lists the images or holds them, give that file."
    if not tree.total and (cause := commonest_refusal(tree.other_paths())):
        return f"{found} {cause}"
    return f"{found} Arrange the images as domain/class/image, or list them in a manifest."


def _doubtful_layout(root: Path, tree: Folder, class_roots: list[ClassRoot]) -> Iterator[Problem]:
    nested = [child.name for child in tree.children if child.is_nested]
    if nested and class_roots[0].folder is tree:
        yield Problem(
            "layout",
            str(root),
            f"{root} is read as one domain, class/image, with subfolders in the classes "
            f"{listing(nested, 5)}. If these are domains, set data.layout=domains.",
        )
    homes: dict[str, set[str]] = {}
    for class_root in class_roots:
        for folder in class_root.folder.children:
            homes.setdefault(name_key(folder.name), set()).add(class_root.domain)
    domains = sorted(set().union(*homes.values()))
    if len(domains) > 1 and all(len(home) == 1 for home in homes.values()):
        yield Problem(
            "layout",
            str(root),
            f"In {root}, {listing(domains, 5)} are read as domains, but they share no class. "
            "If they are classes with subfolders, set data.layout=classes.",
        )


def _left_out(root: Path, tree: Folder, class_roots: list[ClassRoot]) -> Iterator[Problem]:
    classes = {folder for class_root in class_roots for folder in class_root.folder.children}
    above = {folder.parts[:depth] for folder in classes for depth in range(len(folder.parts))}
    stack = [tree]
    while stack:
        folder = stack.pop()
        path = root.joinpath(*folder.parts)
        if folder in classes:
            yield from _other_files(path, folder)
            continue
        leads_to_classes = folder.parts in above
        if leads_to_classes:
            stack.extend(reversed(folder.children))
        if count := len(folder.images) if leads_to_classes else folder.total:
            example = folder.images[0] if folder.images else Path(next(folder.paths())).name
            yield Problem(
                "unlabelled",
                str(path),
                f"{path}: left out {counted(count, 'image')} outside the class folders, such as "
                f"{example}. Move them into class folders to use them.",
            )


def _other_files(path: Path, folder: Folder) -> Iterator[Problem]:
    names = [name for inner in folder.descendants() for name in inner.other_files]
    if names:
        suffixes = Counter(Path(name).suffix.lower() or name for name in names)
        yield Problem(
            "other_files",
            str(path),
            f"{path}: left out {counted(len(names), 'file')} of no known image format "
            f"({listing(dict(suffixes.most_common()), 5)}). "
            + next(filter(None, map(refusal, names)), "Convert any pictures to PNG or JPEG."),
        )


def _empty_folders(root: Path, tree: Folder, class_roots: list[ClassRoot]) -> Iterator[Problem]:
    for folder in dict.fromkeys([tree, *(class_root.folder for class_root in class_roots)]):
        for empty in folder.empty_children:
            path = root.joinpath(*empty.parts)
            message = (
                f"{path} holds no images and is left out. Fill it if it is a domain or a class."
            )
            yield Problem("empty_folder", str(path), message)
