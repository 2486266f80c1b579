"""A data folder's tree of images, in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from afield.data.names import is_image_folder
from afield.data.readers.walk import Parts, Report, walk


@dataclass(eq=False)
class Folder:
    """A folder and the images below it."""

    parts: Parts
    images: list[str] = field(default_factory=list)
    children: list["Folder"] = field(default_factory=list)  # Those with images below them.
    empty_children: list["Folder"] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    total: int = 0

    @property
    def name(self) -> str:
        """The folder's own name; empty for the root."""
        return self.parts[-1] if self.parts else ""

    @property
    def prefix(self) -> str:
        """What the paths of its files start with."""
        return "".join(f"{part}/" for part in self.parts)

    @property
    def is_plain_images(self) -> bool:
        """Whether it is called `images` and holds just those, as in `class/images`."""
        return is_image_folder(self.name) and not self.children

    @property
    def is_nested(self) -> bool:
        """Whether it holds folders of images rather than images. A few strays do not count."""
        if not self.images:
            return not all(child.is_plain_images for child in self.children)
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
            prefix = folder.prefix
            yield from (prefix + name for name in folder.images)

    def other_paths(self) -> Iterator[str]:
        """The same for the files that are no images, in folders without images too."""
        stack = [self]
        while stack:
            folder = stack.pop()
            yield from (folder.prefix + name for name in folder.other_files)
            stack += reversed(folder.children + folder.empty_children)

    def keep(self, is_kept: Callable[[str], bool]) -> int:
        """Remove the images whose paths fail a test, and the folders that this empties.

        Returns how many images went.
        """
        before = self.total
        for folder in reversed(list(self.descendants())):
            prefix = folder.prefix
            folder.images = [name for name in folder.images if is_kept(prefix + name)]
            folder.children = [child for child in folder.children if child.total]
            folder.total = len(folder.images) + sum(child.total for child in folder.children)
        return before - self.total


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
                parent.empty_children.append(folder)
    return folders[()]
