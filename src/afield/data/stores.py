"""Where a catalogue's images are: in files, or in the caller's data sets or columns."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np


class MapDataset(Protocol):
    """A PyTorch-style data set whose items are (image, label)."""

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class PackedStrings:
    """Strings in two arrays, which take far less memory than a list of them."""

    characters: np.ndarray
    offsets: np.ndarray

    @classmethod
    def pack(cls, strings: Iterable[str]) -> "PackedStrings":
        """Pack strings, among them file names that are not valid Unicode."""
        characters, offsets = bytearray(), [0]
        for string in strings:
            characters += string.encode("utf-8", "surrogatepass")
            offsets.append(len(characters))
        return cls(np.frombuffer(characters, np.uint8), np.array(offsets, np.int64))

    def __getitem__(self, index: int) -> str:
        start, end = self.offsets[index : index + 2]
        return self.characters[start:end].tobytes().decode("utf-8", "surrogatepass")


@dataclass(frozen=True)
class FileStore:
    """Images in files. A key is a path with forward slashes, absolute or relative to `root`."""

    root: str

    def name(self, domain: str, key: str) -> str:
        """A path that can be opened from the current folder."""
        return os.path.join(self.root, key.replace("/", os.sep))  # noqa: PTH118

    def source(self, domain: str, key: str) -> Any:
        """What `read_image` takes."""
        return self.name(domain, key)


@dataclass(frozen=True, eq=False)
class DatasetStore:
    """Images in one data set per domain. A key is the item's index."""

    datasets: Mapping[str, MapDataset]

    def name(self, domain: str, key: str) -> str:
        """The item as Python would spell it."""
        return f"{domain}[{int(key)}]"

    def source(self, domain: str, key: str) -> Any:
        """What `read_image` takes."""
        return self.datasets[domain][int(key)][0]


@dataclass(frozen=True, eq=False)
class ColumnStore:
    """Images in a column in memory. A key is a row's position, which `image_at` takes."""

    image_at: Callable[[int], Any]
    paths: Mapping[int, str] = field(default_factory=dict)  # Of the rows known to be files.
    title: str = "data"

    def name(self, domain: str, key: str) -> str:
        """A file's path, or the row as Python would spell it."""
        return self.paths.get(int(key)) or f"{self.title}[{int(key)}]"

    def source(self, domain: str, key: str) -> Any:
        """What `read_image` takes."""
        return self.image_at(int(key))


Store = FileStore | DatasetStore | ColumnStore
