"""Finding the near-duplicates among a catalogue's images, cropped and shifted ones included."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.images.read import read_image
from afield.data.loading.threads import chunks, default_threads, map_batches, or_error
from afield.data.settings import DataSettings
from afield.data.similarity.alignment import SIDE, likeness
from afield.data.similarity.fingerprints import DECODE_SIZE, find_copies, fingerprints_of, thumbnail
from afield.data.similarity.groups import near_duplicate_pairs
from afield.data.stores import FileStore
from afield.progress import Progress

# A pair is a copy if it is very alike, or fairly alike while neither image has a look-alike.
_VERY_ALIKE, _FAIRLY_ALIKE, _LOOK_ALIKE = 0.92, 0.8, 0.6
_NEIGHBOURS = 4
_LAYOUT_SIDE = 6
# Thumbnails of this many images take 230 MB. Among more, cropped copies are not looked for.
MOST_ALIGNED = 100_000
# Up to this many rows, comparing all pairs is quicker than clustering.
_EXACT_UP_TO = 4096
_CELLS_SEARCHED = 8
_MOST_SIMILARITIES = 2**23


@dataclass
class NearDuplicateFinder:
    """Decodes each image once and aligns each pair once, however many runs of a study ask.

    Its methods take a catalogue of readable images, and their content digests.
    """

    settings: DataSettings
    progress: Progress
    decode_size: int = DECODE_SIZE
    _decoded: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    _pairs: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict)
    _scores: dict[tuple[int, int], float] = field(default_factory=dict)

    def fingerprints(self, catalogue: Catalogue, digests: np.ndarray, domain: str) -> np.ndarray:
        """Those of a domain's images. One that cannot be decoded is known by its digest alone."""
        if domain not in self._decoded:
            self._decoded[domain] = self._decode(catalogue, digests, domain)
        return self._decoded[domain][0]

    def pairs(
        self, catalogue: Catalogue, digests: np.ndarray, domains: Sequence[str]
    ) -> np.ndarray:
        """The near-duplicates among these domains, as indices. No other domain affects them."""
        key, indices = tuple(sorted(set(domains))), catalogue.indices_of(domains)
        if key not in self._pairs:
            fingerprints = np.concatenate([self.fingerprints(catalogue, digests, d) for d in key])
            aligned = None
            if self._aligns(indices):
                thumbnails = np.concatenate([self._decoded[domain][1] for domain in key])
                turned = turned_pairs(thumbnails, fingerprints, catalogue.label_ids[indices])
                aligned = np.concatenate([turned, self.aligned(catalogue, digests, key)])
            self._pairs[key] = near_duplicate_pairs(
                fingerprints, strata_of(catalogue)[indices], aligned
            )
        return indices[self._pairs[key]]

    def aligned(
        self, catalogue: Catalogue, digests: np.ndarray, domains: Sequence[str]
    ) -> np.ndarray:
        """The pairs that aligning thumbnails finds, as positions among these domains' images."""
        for domain in domains:
            self.fingerprints(catalogue, digests, domain)
        thumbnails = np.concatenate([self._decoded[domain][1] for domain in sorted(domains)])
        with self.progress.task("Looking for near-duplicates", None):
            own = digests[catalogue.indices_of(domains)]
            return aligned_pairs(thumbnails, own, scores=self._scores)

    def _aligns(self, indices: np.ndarray) -> bool:
        return self.settings.links_near_duplicates and len(indices) <= MOST_ALIGNED

    def _decode(
        self, catalogue: Catalogue, digests: np.ndarray, domain: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """The fingerprints, and the thumbnails if they will be aligned."""

        @or_error
        def read(index: int) -> np.ndarray:
            image = read_image(
                catalogue.source(index),
                intensity=self.settings.intensity,
                channels=self.settings.channels,
                min_size=self.decode_size,
                name=catalogue.name(index),
            )
            return thumbnail(image)

        indices, blank = catalogue.indices(domain), np.zeros((SIDE, SIDE), np.uint8)
        threads = default_threads() if isinstance(catalogue.store, FileStore) else 0
        fingerprints, kept = [], [blank[None][:0]]
        with self.progress.task(f"Fingerprinting {domain}", len(indices)) as advance:
            for batch, results in map_batches(read, chunks(indices.tolist(), 256), threads):
                thumbnails = np.stack([x if isinstance(x, np.ndarray) else blank for x in results])
                fingerprints.append(fingerprints_of(thumbnails, digests[list(batch)]))
                if self._aligns(indices):
                    kept.append(thumbnails)
                advance(len(batch))
        return np.concatenate(fingerprints), np.concatenate(kept)


def strata_of(catalogue: Catalogue) -> np.ndarray:
    """Per image, a number for its class within its domain."""
    return catalogue.domain_ids.astype(np.int64) << 32 | catalogue.label_ids


def turned_pairs(
    thumbnails: np.ndarray, fingerprints: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """The pairs within a class of which one is the other mirrored, or rotated by quarter turns."""
    found, no_digests = [], np.zeros(len(labels), np.uint64)
    # Three quarter turns are found from the other image of the pair.
    for mirrored, turns in ((0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (1, 3)):
        views = np.rot90(thumbnails[..., ::-1] if mirrored else thumbnails, turns, (1, 2))
        found.append(find_copies(fingerprints_of(views, no_digests), fingerprints))
    pairs = np.concatenate(found)
    return pairs[np.equal(*labels[pairs.T])]


def aligned_pairs(
    thumbnails: np.ndarray,
    digests: np.ndarray,
    features: np.ndarray | None = None,
    scores: dict[tuple[int, int], float] | None = None,
) -> np.ndarray:
    """The pairs that show one picture. Of identical files, only the first takes part.

    Candidates are near in their coarse layout of light and dark, or in `features`.
    `scores` remembers the likeness of pairs of digests from one call to the next.
    """
    own = np.unique(digests, return_index=True)[1]  # In order of content, not of location.
    block = SIDE // _LAYOUT_SIDE
    layouts = thumbnails.reshape(-1, _LAYOUT_SIDE, block, _LAYOUT_SIDE, block)
    layouts = layouts.mean((2, 4), dtype=np.float32).reshape(len(thumbnails), -1)[own]
    candidates = [neighbour_pairs(layouts - layouts.mean(axis=1, keepdims=True), _NEIGHBOURS)]
    if features is not None:
        candidates.append(neighbour_pairs((features - features.mean(axis=0))[own], _NEIGHBOURS))
    pairs = own[np.unique(np.concatenate(candidates), axis=0)]
    scores, keys = {} if scores is None else scores, list(map(tuple, digests[pairs].tolist()))
    new = [row for row, key in enumerate(keys) if key not in scores]
    scores.update(zip((keys[row] for row in new), likeness(thumbnails, pairs[new]), strict=True))
    alike = np.array([scores[key] for key in keys])
    look_alikes = pairs[(alike >= _LOOK_ALIKE) & (alike < _FAIRLY_ALIKE)]
    has_look_alike = np.isin(pairs, look_alikes).any(axis=1)
    return np.sort(pairs[alike >= np.where(has_look_alike, _VERY_ALIKE, _FAIRLY_ALIKE)])


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Rows of length 1. A row of zeros stays one."""
    rows = np.nan_to_num(rows.astype(np.float32), copy=False)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return rows


def neighbour_pairs(rows: np.ndarray, count: int) -> np.ndarray:
    """Pairs (i, j), i < j, in which one row is among the `count` nearest to the other.

    Many rows are clustered into √n cells, and each is compared with those of its nearest cells
    (an inverted file), so the time grows as n^1.5 and the memory as n.
    """
    rows = unit_rows(rows)
    nearest = np.full((len(rows), count), -1)
    similarity = np.full((len(rows), count), -np.inf, np.float32)
    for members, queries in _cells(rows):
        step, stored = max(_MOST_SIMILARITIES // len(members), 1), rows[members].T
        for start in range(0, len(queries), step):
            block = queries[start : start + step]
            scores = rows[block] @ stored
            scores[block[:, None] == members] = -np.inf
            top = _largest(scores, count)
            scores = np.hstack([similarity[block], np.take_along_axis(scores, top, 1)])
            found = np.hstack([nearest[block], members[top]])
            best = _largest(scores, count)
            nearest[block] = np.take_along_axis(found, best, 1)
            similarity[block] = np.take_along_axis(scores, best, 1)
    first, column = np.nonzero(np.isfinite(similarity))
    return np.unique(np.sort(np.column_stack([first, nearest[first, column]])), axis=0)


def _cells(rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each cell, its rows and the rows that search it."""
    if len(rows) <= _EXACT_UP_TO:
        return [(np.arange(len(rows)),) * 2] if len(rows) else []
    from sklearn.cluster import MiniBatchKMeans

    count = int(len(rows) ** 0.5)
    clusters = MiniBatchKMeans(count, init="random", n_init=1, max_iter=3, random_state=0)
    centres = unit_rows(clusters.fit(rows).cluster_centers_)
    homes, searched = [], []
    for block in np.array_split(rows, len(rows) // _EXACT_UP_TO):
        scores = block @ centres.T
        homes.append(scores.argmax(axis=1))
        searched.append(_largest(scores, _CELLS_SEARCHED).copy())
    home, near = np.concatenate(homes), np.concatenate(searched)
    return [(np.flatnonzero(home == c), np.nonzero(near == c)[0]) for c in np.unique(home)]


def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Per row, the columns of its largest scores, in no order."""
    count = min(count, scores.shape[1])
    return np.argpartition(scores, -count, axis=1)[:, -count:]
