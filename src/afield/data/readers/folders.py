"""A catalogue from a folder of images."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from afield.data.catalogue import Catalogue, Entry, build_catalogue
from afield.data.names import name_key, tidy
from afield.data.problems import Problem, counted
from afield.data.readers.layouts import ClassRoot, find_class_roots
from afield.data.readers.tree import Folder, read_tree
from afield.data.settings import DataSettings
from afield.data.stores import FileStore
from afield.errors import AfieldError, listing

_MANIFEST_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


def read_folder(root: Path, settings: DataSettings) -> Catalogue:
    """Catalogue `domain/class/image`, or one of the layouts that are close to it."""
    problems: list[Problem] = []
    tree = read_tree(root, problems.append)
    class_roots = find_class_roots(tree, settings.layout)
    only_domain = tidy(root.resolve().name) or "all"
    entries = [
        Entry(class_root.domain or only_domain, folder.name, path, class_root.part)
        for class_root in class_roots
        for folder in class_root.folder.children
        for path in folder.paths()
    ]
    if not entries:
        raise AfieldError(_why_nothing(root, tree, problems))
    if settings.layout == "auto":
        problems += _doubtful_layout(root, tree, class_roots)
    problems += _left_out(root, tree, class_roots)
    problems += _empty_folders(root, tree, class_roots)
    store = FileStore(str(root))
    return build_catalogue(entries, store, problems, exact_names=settings.exact_names)


def _why_nothing(root: Path, tree: Folder, problems: list[Problem]) -> str:
    found = f"{root} holds no images."
    if tree.total:
        found = f"{root} holds {counted(tree.total, 'image')}, but none inside a class folder."
    if problems:
        found += f" {problems[0].message}"
    for name in tree.other_files:
        if name.lower().endswith(_MANIFEST_SUFFIXES):
            return f"{found} If {root / name} lists the images and their labels, give that file."
        if name.lower().endswith(_ARCHIVE_SUFFIXES):
            return f"{found} Unpack {root / name} first."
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
            f"({listing(dict(suffixes.most_common()), 5)}). Convert any pictures to PNG or JPEG.",
        )


def _empty_folders(root: Path, tree: Folder, class_roots: list[ClassRoot]) -> Iterator[Problem]:
    for folder in dict.fromkeys([tree, *(class_root.folder for class_root in class_roots)]):
        for name in folder.empty_children:
            path = root.joinpath(*folder.parts, name)
            message = (
                f"{path} holds no images and is left out. Fill it if it is a domain or a class."
            )
            yield Problem("empty_folder", str(path), message)
