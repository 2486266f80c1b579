"""Working out which level of a folder tree names the domains, the parts and the classes."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from afield.data.names import Part, is_image_folder, name_key, part_named, tidy
from afield.data.readers.tree import Folder

_ARRANGEMENT = re.compile(
    r"((train(ing)?|test(ing)?|eval(uation)?|val(id(ation)?)?|images?|imgs?|jpegimages|data)[\W_]*)+"
    r"(set|(part[\W_]*)?\d+)?",
    re.IGNORECASE,
)
_NUMBERED = re.compile(
    r"(^|[\W_])(patient|subject|case|slide|study|series|video|cam|camera|batch|part|fold|shard)"
    r"[\W_]*\d",
    re.IGNORECASE,
)


class ClassRoot(NamedTuple):
    """A folder whose subfolders are classes. An empty domain stands for the only one."""

    folder: Folder
    domain: str
    part: Part = Part.NONE


def is_arrangement(name: str) -> bool:
    """Whether a folder's name, such as `test1` or `images`, says how files are kept."""
    return bool(_ARRANGEMENT.fullmatch(name))


def is_numbered_source(name: str) -> bool:
    """Whether a folder's name, such as `patient_007` or `cam2`, says where images come from."""
    return bool(_NUMBERED.search(name))


def find_class_roots(root: Folder, layout: str) -> list[ClassRoot]:
    """Every folder of class folders in a tree. `layout` is the setting `data.layout`."""
    if layout == "classes":
        return [ClassRoot(folder, "", part) for part, folder in _parts(root) or [(Part.NONE, root)]]
    if layout == "domains":
        return _domain_roots(root, Part.NONE)
    if parts := _parts(root):
        if any(_share_classes(folder.children) for _, folder in parts):
            return [
                class_root for part, folder in parts for class_root in _domain_roots(folder, part)
            ]
        return [
            class_root
            for part, folder in parts
            for class_root in _class_roots(folder, "", part, set())
        ]
    if not _holds_domains(root):
        return [ClassRoot(root, "")]
    if len(root.children) == 1 and _wraps_domains(root.children[0]):
        return find_class_roots(_unwrapped(root), layout)
    return _domain_roots(root, Part.NONE)


def _unwrapped(folder: Folder) -> Folder:
    """The first folder, going down, that holds more than a single subfolder."""
    while len(folder.children) == 1 and folder.children[0].is_nested:
        folder = folder.children[0]
    return folder


def _wraps_domains(folder: Folder) -> bool:
    """Whether this is the extra level that unpacking an archive leaves, not a lone domain."""
    inner = _unwrapped(folder)
    if parts := _parts(inner):
        return any(_share_classes(part.children) for _, part in parts)
    return _share_classes(inner.children)


def _holds_domains(root: Folder) -> bool:
    nested = sum(child.is_nested for child in root.children)
    return 2 * nested > len(root.children) or _share_classes(root.children)


def _share_classes(folders: list[Folder]) -> bool:
    """Whether two subfolder names recur among these folders, as classes do among domains."""
    names: Counter[str] = Counter()
    for folder in folders:
        if folder.is_nested:
            class_roots = _class_roots(folder, "", Part.NONE, set())
            names.update(
                {name_key(c.name) for class_root in class_roots for c in class_root.folder.children}
            )
    return sum(count > 1 for count in names.values()) > 1


def _domain_roots(root: Folder, part: Part) -> list[ClassRoot]:
    plain = [child for child in root.children if len(child.children) > 1 and not _parts(child)]
    classes = {name_key(folder.name) for domain in plain for folder in domain.children}
    return [
        class_root
        for domain in root.children
        for class_root in _class_roots(domain, tidy(domain.name), part, classes)
    ]


def _class_roots(folder: Folder, domain: str, part: Part, classes: set[str]) -> Iterator[ClassRoot]:
    while inner := _level_in_between(folder, classes):
        folder = inner
    parts = _parts(folder) if part is Part.NONE else []
    for inner_part, inner in parts:
        yield from _class_roots(inner, domain, inner_part, classes)
    if not parts:
        yield ClassRoot(folder, domain, part)


def _level_in_between(folder: Folder, classes: set[str]) -> Folder | None:
    """The subfolder that holds the classes, as `images` does in `domain/images/class`."""
    for child in folder.children:
        if child.is_nested and is_image_folder(child.name):
            return child
    if len(folder.children) != 1 or _parts(folder):
        return None
    (child,) = folder.children
    # A lone class with subfolders looks the same, so a class name that other domains use wins.
    is_class = name_key(child.name) in classes or len(_unwrapped(child).children) < 2
    return child if child.is_nested and not is_class else None


def _parts(folder: Folder) -> list[tuple[Part, Folder]]:
    """The subfolders train, val and test, unless they are classes: a train is also a vehicle."""
    named = [(part, child) for child in folder.children if (part := part_named(child.name))]
    nested = sum(child.is_nested for _, child in named)
    others = [child for child in folder.children if not part_named(child.name)]
    is_alone = all(is_arrangement(child.name) and not child.is_nested for child in others)
    return named if nested > 1 or (nested == 1 and is_alone) else []
