"""Adding images to a site: their features, groups and strata, and how they differ."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from afield.adaptation.assess import compare_site
from afield.adaptation.sampling import stratify
from afield.data.similarity.fingerprints import FINGERPRINT_BYTES, digests_of
from afield.data.similarity.groups import components, independent_groups, pairs_of_equals
from afield.errors import AfieldError
from afield.inference.features import extract_features
from afield.inference.image_set import ImageSet
from afield.inference.overlap import find_overlap
from afield.inference.prediction import TileBox
from afield.inference.predictor import Predictor
from afield.seeds import stream
from afield.site.images import file_digest, locate, remember_files
from afield.site.store import Store
from afield.views.outcomes import verdict_sentence

IMAGES_COMPARED = 2000
_BOXED_EXAMPLES = 6


@dataclass(frozen=True, eq=False)
class Intake:
    """Files to record, and a row of each array for every image among them that is new.

    Attributes:
        files: The absolute path, digest and group name of each.
        known: Whether the first model has seen the image, or another of its group.
        boxes: A tiled model's, by digest, of the images with the strongest.
    """

    files: list[tuple[str, int, str]]
    fingerprints: np.ndarray
    features: np.ndarray
    known: np.ndarray
    boxes: dict[int, tuple[TileBox, ...]] = field(default_factory=dict)

    @classmethod
    def read(cls, model: Predictor, images: ImageSet, have: frozenset[int], progress: bool) -> Self:
        """Only files whose digests are not among `have` are decoded."""
        catalogue, paths = images.catalogue, absolute_paths(images)
        digests = [file_digest(path) if have else None for path in paths]
        is_new = np.array([digest not in have for digest in digests], bool)
        files = [
            (paths[row], digests[row] or 0, catalogue.group(images.ids[row]))
            for row in np.flatnonzero(~is_new)
        ]
        if files and not is_new.any():
            fingerprints = np.zeros((0, FINGERPRINT_BYTES), np.uint8)
            return cls(files, fingerprints, np.zeros((0, model.num_features)), is_new[:0])
        table = extract_features(model, images.take(is_new), "Reading the site", progress=progress)
        if not np.isfinite(table.logits).all():
            raise AfieldError("The model's outputs are not finite, so its training has diverged.")
        names, new = [catalogue.group(index) for index in table.ids], digests_of(table.fingerprints)
        files += zip(absolute_paths(table), new.tolist(), names, strict=True)
        known = find_overlap(model.metadata, table, at_its_site=True).mask()
        rows = np.sort(np.unique(new, return_index=True)[1])
        boxed = [] if table.boxes is None else zip(new.tolist(), table.boxes, strict=True)
        strongest = sorted((x for x in boxed if x[1]), key=lambda x: -x[1][0].confidence)
        boxes = dict(strongest[:_BOXED_EXAMPLES])
        return cls(files, table.fingerprints[rows], table.features[rows], known[rows], boxes)

    def links(self, store: Store) -> tuple[np.ndarray, np.ndarray]:
        """All fingerprints, old and new, and the pairs of images known to share a group."""
        fingerprints = np.concatenate([store.fingerprints(), self.fingerprints])
        image_of = {digest: row for row, digest in enumerate(digests_of(fingerprints).tolist())}
        named = [(i, json.loads(name)) for i, name in store.execute("SELECT * FROM group_names")]
        named += [(image_of[digest], name) for _, digest, name in self.files if name]
        first: dict[str, int] = {}
        pairs = np.array([(first.setdefault(name, i), i) for i, name in named], np.int64)
        earlier = pairs_of_equals(store.population().groups + 1)
        return fingerprints, np.concatenate([pairs.reshape(-1, 2), earlier])

    @staticmethod
    def arrange(
        links: tuple[np.ndarray, np.ndarray], model: Predictor, features: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The logits and groups of all images. Groups may merge, but never split."""
        assert model.head is not None
        (fingerprints, pairs), logits = links, model.head(features)
        alike = independent_groups(fingerprints, None, model.target.predict(logits))
        return logits, components(len(features), pairs, pairs_of_equals(alike + 1))

    def insert(self, store: Store, folder: Path, logits: np.ndarray, groups: np.ndarray) -> None:
        """`logits` and `groups` are for all images, old and new."""
        first, old = store.count(), store.population()
        changed = np.flatnonzero(groups[:first] != old.groups).tolist()
        moves = ((int(groups[image]), image) for image in changed)
        store.executemany("UPDATE images SET group_id = ? WHERE id = ?", moves)
        if len(self.features):
            # They had no chance in earlier draws, so they form strata of their own.
            strata = stratify(logits[first:]) + old.strata.max(initial=-1) + 1
            columns = digests_of(self.fingerprints), strata, groups[first:], self.known
            rows = zip(self.fingerprints, *(each.tolist() for each in columns), strict=True)
            store.executemany(
                "INSERT INTO images (id, fingerprint, digest, stratum, group_id, known) "
                "VALUES (?, ?, ?, ?, ?, ?)",
                ((image, row[0].tobytes(), *row[1:]) for image, row in enumerate(rows, first)),
            )
            store.add_features(first, self.features)
        if self.boxes and not store.get("boxes"):
            store.put("boxes", list(self.boxes.items()))
        remember_files(store, folder, (each[:2] for each in self.files))
        store.executemany(
            "INSERT OR IGNORE INTO group_names SELECT id, ? FROM images WHERE digest = ?",
            ((json.dumps(name), digest) for _, digest, name in self.files if name),
        )
        store.execute(
            "UPDATE images SET known = 1 "
            "WHERE group_id IN (SELECT group_id FROM images WHERE known)"
        )
        present = json.dumps([digest for _, digest, _ in self.files])
        found = store.execute(
            "SELECT images.id FROM json_each(?) JOIN images ON digest = value", [present]
        )
        store.put("missing", sorted(set(store.get("missing", ())) - {row[0] for row in found}))
        store.put("groups", len(np.unique(groups)))
        store.put("known", store.execute("SELECT sum(known) FROM images").fetchone()[0])


def absolute_paths(images: ImageSet) -> list[str]:
    """A site keeps no pixels, so images in memory are refused."""
    sources = [images.catalogue.source(index) for index in images.ids.tolist()]
    if not all(isinstance(each, str | Path) for each in sources):
        raise AfieldError("A site needs its images as files. Save them, and give their paths.")
    return [str(Path(each).absolute()) for each in sources]


def compare(store: Store, folder: Path, model: Predictor, features: np.ndarray) -> dict[str, Any]:
    """The verdict of `assess` on a random draw from the images whose files can be found."""
    assert model.head is not None
    drawn = stream("site comparison").permutation(len(features))[:IMAGES_COMPARED].tolist()
    paths = {image: path for image in drawn if (path := locate(store, folder, image))}
    if not paths:
        return store.get("comparison")
    rows = features[list(paths)]
    found = compare_site(model, rows, model.head(rows), list(map(Path, paths.values())))
    return {
        "verdict": found.verdict,
        "differences": found.differences,
        "predictions": found.answers,
        "warnings": [verdict_sentence(found.to_json())] * (found.limit is None) + found.warnings,
    }
