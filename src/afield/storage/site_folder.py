"""A site's folder: one SQLite database, and a model file for each version."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from afield.errors import AfieldError, require_known_format
from afield.files import PathLike, atomic_path

FORMAT_VERSION = 1
DATABASE_NAME = "site.sqlite"
_APPLICATION_ID = int.from_bytes(b"afld")
_SECONDS_TO_WAIT = 60

# Paths are stored as the file system's bytes, and names as JSON, since neither need be valid text.
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE properties (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE images (
    id INTEGER PRIMARY KEY,     -- From 0 with no gaps: the image's row of the features.
    digest INTEGER NOT NULL UNIQUE,
    fingerprint BLOB NOT NULL,
    stratum INTEGER NOT NULL,
    group_id INTEGER NOT NULL,  -- Shared by images of one named group, and by near-duplicates.
    known INTEGER NOT NULL      -- The first model had seen it, so it cannot measure anything.
);
CREATE TABLE group_names (
    image INTEGER NOT NULL REFERENCES images,
    name TEXT NOT NULL,
    PRIMARY KEY (image, name)
);
CREATE TABLE files (            -- Every place where an image has been found, the latest last.
    image INTEGER NOT NULL REFERENCES images,
    path BLOB NOT NULL,
    relative_path BLOB NOT NULL,  -- From the site's folder, for when both are moved together.
    PRIMARY KEY (image, path)
);
CREATE INDEX files_by_path ON files (path);
CREATE TABLE features (first_image INTEGER PRIMARY KEY, count INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE samples (
    position INTEGER PRIMARY KEY,
    image INTEGER NOT NULL UNIQUE REFERENCES images,
    purpose TEXT NOT NULL CHECK (purpose IN ('fit', 'calibration', 'test')),
    random INTEGER NOT NULL,    -- Whether it is part of a random sample.
    population INTEGER NOT NULL -- How many images the site had then.
);
CREATE TABLE labels (           -- Only ever appended to. An image's last row counts.
    id INTEGER PRIMARY KEY,
    image INTEGER NOT NULL REFERENCES samples (image),
    status TEXT NOT NULL CHECK (status IN ('labelled', 'none of these', 'skipped', 'waiting')),
    label TEXT,
    created TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ'))
);
CREATE INDEX labels_by_image ON labels (image);
CREATE TABLE versions (
    number INTEGER PRIMARY KEY,
    parent INTEGER REFERENCES versions,
    kind TEXT NOT NULL,
    file TEXT NOT NULL,
    model_id TEXT NOT NULL,
    details TEXT NOT NULL,
    created TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ'))
);
CREATE TABLE fitted (
    version INTEGER NOT NULL REFERENCES versions,
    image INTEGER NOT NULL REFERENCES images,
    PRIMARY KEY (version, image)
);
CREATE TABLE activations (      -- The last row names the current version.
    id INTEGER PRIMARY KEY,
    version INTEGER NOT NULL REFERENCES versions,
    created TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ'))
);
"""


class SiteStorageError(AfieldError):
    """The database cannot be read or written. Nothing of the failed change was stored."""


class SiteFolder:
    """Each transaction has its own connection, so threads and processes can share a site."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.database = self.path / DATABASE_NAME

    def version_file(self, number: int, name: str) -> Path:
        return self.path / "versions" / str(number) / Path(name).name

    @contextmanager
    def creating(self) -> Iterator[sqlite3.Connection]:
        """A new database, which takes its name only once the block has filled it."""
        with (
            atomic_path(self.database) as partial,
            self._explained(),
            closing(sqlite3.connect(partial)) as connection,
        ):
            connection.executescript(f"PRAGMA journal_mode = OFF; {_SCHEMA}")
            yield connection
            connection.commit()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """When the block ends, its changes are on the disk, all or none."""
        if not self.database.is_file():
            raise SiteStorageError(
                f"{self.path} is not a site: it has no {DATABASE_NAME}. "
                "Create one with `afield site init RUN IMAGES --out SITE`."
            )
        address = f"{self.database.as_uri()}?mode=rw"
        with (
            self._explained(),
            closing(sqlite3.connect(address, _SECONDS_TO_WAIT, uri=True)) as connection,
        ):
            # A rollback journal, unlike WAL, works on network drives and leaves one file to copy.
            connection.executescript(
                "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON;"
                f"PRAGMA trusted_schema = OFF; BEGIN {'IMMEDIATE' if write else ''}"
            )
            if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise sqlite3.DatabaseError("it is not the database of a site")
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            require_known_format(self.path, version, FORMAT_VERSION)
            yield connection
            connection.commit()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise SiteStorageError(
                f"Cannot use {self.database}: {error}. This change was not saved, and earlier ones "
                "are intact. Check the free space and the permissions, then try again."
            ) from error
        except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise
        except sqlite3.DatabaseError as error:
            raise SiteStorageError(
                f"{self.database} is damaged ({error}). Restore it from a copy."
            ) from error


def current_model(location: PathLike) -> Path | None:
    """The model file of a site's current version, or None if `location` is not a site."""
    folder = SiteFolder(location)
    if not any(folder.path.glob(DATABASE_NAME)):
        return None
    with folder.transaction() as database:
        number, name = database.execute(
            "SELECT number, file FROM activations JOIN versions ON number = version "
            "ORDER BY id DESC LIMIT 1"
        ).fetchone()
    return folder.version_file(number, name)


def image_files(location: PathLike, count: int) -> list[Path]:
    """Files of up to `count` of a site's images. They are chosen by digest, and so at random."""
    folder, found = SiteFolder(location), {}
    with folder.transaction() as database:
        for image, *places in database.execute(
            "SELECT image, relative_path, path FROM files "
            "WHERE image IN (SELECT id FROM images ORDER BY digest LIMIT ?) ORDER BY rowid",
            [count],
        ):
            for file in (folder.path / os.fsdecode(each) for each in places):
                if os.path.isfile(file):  # noqa: PTH113 (never raises)
                    found[image] = file
    return list(found.values())
