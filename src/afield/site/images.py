"""Finding the files of a site's images. An image is known by its content, wherever it lies."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from afield.data.digests import sha256_of
from afield.data.problems import counted
from afield.data.similarity.fingerprints import DIGEST_BYTES
from afield.files import PathLike
from afield.site.store import Store

_FILES_SAMPLED = 100


def file_digest(path: PathLike) -> int | None:
    """The digest that begins a file's fingerprint. None if there is no such file."""
    with suppress(OSError, ValueError):
        return int.from_bytes(sha256_of(path)[:DIGEST_BYTES])
    return None


def remember_files(store: Store, folder: Path, files: Iterable[tuple[str, int]]) -> None:
    """Record where files with these digests are. Those that are not the site's are ignored."""

    def relative(path: str) -> str:
        try:
            return os.path.relpath(path, folder).replace(os.sep, "/")
        except ValueError:  # Another drive.
            return path

    store.executemany(
        "REPLACE INTO files SELECT id, ?, ? FROM images WHERE digest = ?",
        ((os.fsencode(path), os.fsencode(relative(path)), digest) for path, digest in files),
    )


def places(store: Store, folder: Path, image: int) -> list[str]:
    """Where an image's file may be, the latest place first."""
    rows = store.execute(
        "SELECT path, relative_path FROM files WHERE image = ? ORDER BY rowid DESC", [int(image)]
    )
    pairs = ((os.fsdecode(path), os.path.normpath(folder / os.fsdecode(x))) for path, x in rows)
    return list(dict.fromkeys(place for pair in pairs for place in pair))


def locate(store: Store, folder: Path, image: int) -> str | None:
    """A file that has an image's content, if one can be found."""
    (digest,) = store.execute("SELECT digest FROM images WHERE id = ?", [int(image)]).fetchone()
    return next((x for x in places(store, folder, image) if file_digest(x) == digest), None)


def path_of(store: Store, folder: Path, image: int) -> str:
    """An image's file, or else the place where it was last."""
    return locate(store, folder, image) or places(store, folder, image)[0]


def identify(store: Store, path: PathLike, digest: int | None) -> int | None:
    """The image with this digest; or, if the file is gone, the image that was at `path`."""
    if digest is not None:
        row = store.execute("SELECT id FROM images WHERE digest = ?", [digest]).fetchone()
    else:
        row = store.execute(
            "SELECT image FROM files WHERE path = ? ORDER BY rowid DESC",
            [os.fsencode(Path(path).absolute())],
        ).fetchone()
    return row and row[0]


def sample_missing(store: Store, folder: Path) -> tuple[list[str], int]:
    """Of an even sample of the images, the last places of those with no file, and its size.

    Images that `relocate` has already reported as missing are left out.
    """
    images = sorted(set(range(store.count())) - set(store.get("missing", ())))
    sample = [places(store, folder, x) for x in images[:: len(images) // _FILES_SAMPLED or 1]]
    return [each[0] for each in sample if not any(Path(x).is_file() for x in each)], len(sample)


def missing_files(example: str, missing: int, found: int) -> str:
    return (
        f"The files of {missing:,} of the {counted(missing + found, 'image')} looked for have been "
        f"moved, changed or deleted, such as {example}. Run `afield site relocate SITE FOLDER` "
        "to find those that were moved, and to go on without the others."
    )
