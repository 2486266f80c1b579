"""A data folder's tree of images, in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from afield.data.readers.walk import Parts, Report, walk


@dataclass(eq=False)
class Folder:
    """A folder and the images below it."""

    parts: Parts
    images: list[str] = field(default_factory=list)
    children: list["Folder"] = field(default_factory=list)  # Those with images below them.
    empty_children: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    total: int = 0

    @property
    def name(self) -> str:
        """The folder's own name; empty for the root."""
        return self.parts[-1] if self.parts else ""

    @property
    def is_nested(self) -> bool:
        """Whether it holds folders of images rather than images. A few strays do not count."""
        if not self.images:
            return bool(self.children)
        return len(self.children) > 1 and len(self.images) < self.total / 2

    def descendants(self) -> Iterator["Folder"]:
        """This folder and all below it that lead to images."""
        stack = [self]
        while stack:
            folder = stack.pop()
            yield folder
            stack.extend(reversed(folder.children))

    def paths(self) -> Iterator[str]:
        """Every image at or below this folder, relative to the root, with forward slashes."""
        for folder in self.descendants():
            prefix = "".join(f"{part}/" for part in folder.parts)
            yield from (prefix + name for name in folder.images)


def read_tree(root: Path, report: Report) -> Folder:
    """List everything below `root`."""
    folders: dict[Parts, Folder] = {(): Folder(())}
    for parts, name, is_image in walk(root, report):
        if not name:
            folders[parts] = Folder(parts)
        else:
            (folders[parts].images if is_image else folders[parts].other_files).append(name)
    return _linked(folders)


def tree_of_paths(paths: Iterable[str]) -> Folder:
    """The tree that images at these paths, with forward slashes, make up."""
    folders: dict[Parts, Folder] = {(): Folder(())}
    for path in paths:
        *above, name = path.split("/")
        parts = tuple(above)
        if parts not in folders:
            for depth in range(1, len(parts) + 1):
                folders.setdefault(parts[:depth], Folder(parts[:depth]))
        folders[parts].images.append(name)
    return _linked(folders)


def _linked(folders: dict[Parts, Folder]) -> Folder:
    """Join folders, each listed after its parent, into a tree."""
    for folder in reversed(folders.values()):
        folder.total += len(folder.images)
        folder.children.reverse()
        folder.empty_children.reverse()
        if folder.parts:
            parent = folders[folder.parts[:-1]]
            parent.total += folder.total
            if folder.total:
                parent.children.append(folder)
            else:
                parent.empty_children.append(folder.name)
    return folders[()]
