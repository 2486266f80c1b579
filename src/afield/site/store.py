"""The rows of a site's database, as arrays and records."""

import json
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from afield.adaptation.sampling import NOT_ASKED, PURPOSES
from afield.data.similarity.fingerprints import FINGERPRINT_BYTES

LABELLED, NONE_OF_THESE, SKIPPED, WAITING = "labelled", "none of these", "skipped", "waiting"
_ROWS_PER_BLOB = 1024


class Population(NamedTuple):
    """For each image: its stratum, its group, and whether the first model had seen it."""

    strata: np.ndarray
    groups: np.ndarray
    known: np.ndarray


@dataclass(frozen=True)
class Sample:
    """An image that was asked for or imported, with its latest answer.

    Attributes:
        random: Whether it is part of a random sample of the site.
        population: How many images the site had when it was drawn.
    """

    image: int
    digest: int
    group: int
    purpose: str
    random: bool
    population: int
    status: str
    label: str | None


@dataclass(frozen=True)
class Version:
    """One of a site's models. `kind` is "original", "adapted" or "calibrated"."""

    number: int
    parent: int | None
    kind: str
    file: str
    model_id: str
    details: dict[str, Any]
    created: str


class Store:
    """Reads and writes within one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.execute, self.executemany = connection.execute, connection.executemany

    def get(self, key: str, default: Any = None) -> Any:
        row = self.execute("SELECT value FROM properties WHERE key = ?", [key]).fetchone()
        return default if row is None else json.loads(row[0])

    def put(self, key: str, value: Any) -> None:
        self.execute("REPLACE INTO properties VALUES (?, ?)", [key, json.dumps(value)])

    def count(self) -> int:
        return self.execute("SELECT coalesce(max(id) + 1, 0) FROM images").fetchone()[0]

    def population(self) -> Population:
        rows = self.execute("SELECT stratum, group_id, known FROM images ORDER BY id")
        strata, groups, known = np.fromiter(rows, np.dtype((np.int64, 3))).T
        return Population(strata, groups, known.astype(bool))

    def fingerprints(self, images: Iterable[int] | None = None) -> np.ndarray:
        wanted = json.dumps(list(range(self.count()) if images is None else map(int, images)))
        rows = self.execute(
            "SELECT fingerprint FROM json_each(?) AS wanted JOIN images ON images.id = value "
            "ORDER BY wanted.key",
            [wanted],
        )
        joined = b"".join(row[0] for row in rows)
        return np.frombuffer(joined, np.uint8).reshape(-1, FINGERPRINT_BYTES)

    def group_names(self, image: int) -> list[str]:
        rows = self.execute("SELECT name FROM group_names WHERE image = ?", [int(image)])
        return [json.loads(name) for (name,) in rows]

    def features(self) -> np.ndarray:
        features = np.empty((self.count(), self.get("feature_width")), np.float32)
        for first, count, data in self.execute("SELECT first_image, count, data FROM features"):
            features[first : first + count] = np.frombuffer(data, "<f4").reshape(count, -1)
        return features

    def add_features(self, first: int, features: np.ndarray) -> None:
        for start in range(0, len(features), _ROWS_PER_BLOB):
            block = features[start : start + _ROWS_PER_BLOB].astype("<f4")
            row = first + start, len(block), block.tobytes()
            self.execute("INSERT INTO features VALUES (?, ?, ?)", row)

    def samples(self) -> list[Sample]:
        """In the order in which they were asked for."""
        rows = self.execute(
            "SELECT samples.image, digest, group_id, purpose, random, population, status, label "
            "FROM samples JOIN images ON images.id = samples.image LEFT JOIN labels ON labels.id = "
            "(SELECT max(id) FROM labels WHERE image = samples.image) ORDER BY position"
        )
        return [
            Sample(
                i, d, g, purpose, bool(random), size, status or WAITING, name and json.loads(name)
            )
            for i, d, g, purpose, random, size, status, name in rows
        ]

    def purposes(self) -> np.ndarray:
        """For each image, its purpose's place in `PURPOSES`, or `NOT_ASKED`."""
        purposes = np.full(self.count(), NOT_ASKED)
        for image, purpose in self.execute("SELECT image, purpose FROM samples"):
            purposes[image] = PURPOSES.index(purpose)
        return purposes

    def add_sample(self, image: int, purpose: str, random: bool) -> None:
        self.execute(
            "INSERT INTO samples (image, purpose, random, population) VALUES (?, ?, ?, ?)",
            [image, purpose, random, self.count()],
        )

    def add_label(self, image: int, status: str, label: str | None) -> None:
        row = image, status, None if label is None else json.dumps(label)
        self.execute("INSERT INTO labels (image, status, label) VALUES (?, ?, ?)", row)

    def versions(self) -> dict[int, Version]:
        rows = self.execute("SELECT * FROM versions ORDER BY number")
        return {n: Version(n, p, k, f, m, json.loads(d), c) for n, p, k, f, m, d, c in rows}

    def current(self) -> Version:
        (number,) = self.execute("SELECT version FROM activations ORDER BY id DESC").fetchone()
        return self.versions()[number]

    def activate(self, number: int) -> None:
        self.execute("INSERT INTO activations (version) VALUES (?)", [number])

    def fitted(self, number: int) -> list[int]:
        """The images whose labels a version's head was fitted on."""
        rows = self.execute("SELECT image FROM fitted WHERE version = ?", [number])
        return [image for (image,) in rows]
