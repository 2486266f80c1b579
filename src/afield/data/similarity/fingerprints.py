"""Fingerprints: 32 bytes by which an image is recognised under another name, format or size.

The first 6 bytes are a hash of the file, or of the pixels if there is no file. The other 208 bits
describe a grey thumbnail by universal quantization (Boufounos and Rane, 2011): each is the parity
of a rounded random projection. Close pictures differ in few bits, and all others in about half, so
a fingerprint confirms a picture that one already has, but cannot be turned back into one.
Models store fingerprints, so the way in which they are computed must never change.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from afield.data.digests import sha256_of
from afield.data.similarity.alignment import SIDE

FINGERPRINT_BYTES, DIGEST_BYTES = 32, 6
BITS = 8 * (FINGERPRINT_BYTES - DIGEST_BYTES)
_FREQUENCIES = 16
DECODE_SIZE = 4 * SIDE  # A JPEG that is decoded smaller than this gets another fingerprint.

# A copy differs from its original in at most a third as many bits as the eighth nearest image
# does, less a margin. So the more alike different images are, the closer a copy has to be.
_CROWD, _MARGIN, _RATIO = 8, 6, 3
_CROWD_SAMPLE = 2048
_MOST_PER_BUCKET = 16
# An altered copy need only be this much nearer to its original than to any other image. That is
# believed where it holds for a good part of a set.
_ALTERED_RATIO, _ALTERED_FRACTION, _LEAST_ALTERED, _ALTERED_SAMPLE = 1.3, 1 / 3, 5, 128


def thumbnail(image: Image.Image) -> np.ndarray:
    """The SIDE × SIDE grey pixels by which images are compared."""
    return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def fingerprint(image: Image.Image, source: Any = None) -> np.ndarray:
    """The fingerprint of a decoded image. `source` is what it was read from."""
    digest = np.array([content_digest(image, source)], np.uint64)
    return fingerprints_of(thumbnail(image)[None], digest)[0]


def content_digest(image: Image.Image, source: Any = None) -> int:
    """64 bits of the SHA-256 of the file, or else of the pixels. Never 0."""
    digest = None
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):
            digest = sha256_of(source)
    digest = digest or hashlib.sha256(b"%d " % image.width + image.tobytes()).digest()
    return int.from_bytes(digest[:8]) | 1


def fingerprints_of(thumbnails: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Images × 32 bytes, from their thumbnails and content digests."""
    found = np.zeros((len(digests), FINGERPRINT_BYTES), np.uint8)
    found[:, :DIGEST_BYTES] = digests.astype(">u8").view(np.uint8).reshape(-1, 8)[:, :DIGEST_BYTES]
    for start in range(0, len(found), 1024):
        found[start : start + 1024, DIGEST_BYTES:] = _picture_hashes(thumbnails[start:][:1024])
    return found


def digests_of(fingerprints: np.ndarray) -> np.ndarray:
    """The first 6 bytes as a number. 0 stands for an image that could not be read."""
    weights = 256 ** np.arange(DIGEST_BYTES - 1, -1, -1, dtype=np.int64)
    return fingerprints[:, :DIGEST_BYTES] @ weights


def find_copies(queries: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Pairs of rows (query, known) that show one picture. Of identical known files, one is named.

    Time and memory grow in proportion to the number of fingerprints.
    """
    digests, first = np.unique(digests_of(known), return_index=True)
    digests, first = digests[digests != 0], first[digests != 0]
    wanted = digests_of(queries)
    identical = np.flatnonzero(np.isin(wanted, digests))
    pairs = [np.column_stack([identical, first[np.searchsorted(digests, wanted[identical])]])]

    first = first[known[first, DIGEST_BYTES:].any(axis=1)]
    ours, theirs = queries[:, DIGEST_BYTES:], known[first, DIGEST_BYTES:]
    close, distances = _close_pairs(ours, theirs, (BITS // 2 - _MARGIN) // _RATIO)
    rows, row_of = np.unique(close[:, 0], return_inverse=True)
    distinct = np.unique(wanted, return_index=True)[1]
    crowd = np.concatenate([theirs, ours[distinct[~np.isin(wanted[distinct], digests)]]])
    limits = (_crowd_distances(ours[rows], crowd) - _MARGIN) / _RATIO
    close = close[distances <= limits[row_of]]
    pairs.append(np.column_stack([close[:, 0], first[close[:, 1]]]))
    return np.unique(np.concatenate(pairs), axis=0)


def find_altered_copies(queries: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Pairs of rows (query, known), if many queries are brightened, shrunk or trimmed copies.

    `find_copies` judges each image alone, so it misses part of a set that was altered as a whole.
    All pairs are compared only once a sample of the queries has shown such copies.
    """
    hashes, first = np.unique(known[:, DIGEST_BYTES:], axis=0, return_index=True)
    rows = np.flatnonzero(queries[:, DIGEST_BYTES:].any(axis=1))
    if len(hashes) < 2 * _CROWD:
        return np.zeros((0, 2), int)

    def matched(rows: np.ndarray) -> np.ndarray:
        ours = np.unpackbits(queries[rows, DIGEST_BYTES:], axis=1) * np.float32(2) - 1
        best, nearest = np.full((len(rows), 2), -BITS, np.float32), np.zeros(len(rows), int)
        for start in range(0, len(hashes), 512):
            theirs = np.unpackbits(hashes[start : start + 512], axis=1) * np.float32(2) - 1
            agreement = ours @ theirs.T
            closer = agreement.max(axis=1) > best[:, 1]
            nearest[closer] = start + agreement.argmax(axis=1)[closer]
            best = np.partition(np.hstack([best, agreement]), -2, axis=1)[:, -2:]
        second, distance = (BITS - best.T) / 2
        pairs = np.column_stack([rows, first[nearest]])
        return pairs[distance <= (second - _MARGIN) / _ALTERED_RATIO]

    sample = rows[:: len(rows) // _ALTERED_SAMPLE + 1]
    if len(set(matched(sample)[:, 1])) < max(_ALTERED_FRACTION * len(sample), _LEAST_ALTERED):
        return np.zeros((0, 2), int)
    return np.concatenate([matched(rows[x : x + 4096]) for x in range(0, len(rows), 4096)])


def close_pairs(fingerprints: np.ndarray, most_bits: int) -> np.ndarray:
    """Pairs of rows whose pictures differ in at most `most_bits`, however many are that alike."""
    rows = np.flatnonzero(fingerprints[:, DIGEST_BYTES:].any(axis=1))
    hashes = fingerprints[rows, DIGEST_BYTES:]
    return rows[_close_pairs(hashes, hashes, most_bits)[0]]


def _picture_hashes(thumbnails: np.ndarray) -> np.ndarray:
    cosines, weights, projection, offsets = _constants()
    pixels = thumbnails.astype(np.float32)
    detail = (cosines @ pixels @ cosines.T * weights).reshape(len(pixels), -1)
    detail /= np.maximum(np.linalg.norm(detail, axis=1, keepdims=True), 1e-6)
    spread = pixels.std(axis=(1, 2))
    levels = [pixels.mean(axis=(1, 2)) / 64, np.log(spread + 1) / 2]
    steps = np.floor(np.column_stack([detail, *levels]) @ projection + offsets)
    hashes = np.packbits(steps.astype(np.int64) & 1, axis=1)
    hashes[spread == 0] = 0  # A blank picture has nothing to be recognised by, but its digest.
    return hashes


@cache
def _constants() -> tuple[np.ndarray, ...]:
    """The cosine transform, weights that even out a picture's spectrum, and the projections."""
    frequencies = np.arange(_FREQUENCIES)
    cosines = np.cos(np.pi * frequencies[:, None] * (np.arange(SIDE) + 0.5) / SIDE)
    cosines[0] /= np.sqrt(2)
    weights = np.hypot(frequencies[:, None], frequencies)
    # NumPy's generators may change between versions; SHAKE cannot.
    stream = hashlib.shake_256(b"afield fingerprint").digest(2 * BITS * (_FREQUENCIES**2 + 3))
    uniform = np.frombuffer(stream, "<u2").reshape(-1, BITS) / 2**16
    parts = cosines, weights, (uniform[1:] - 0.5) * np.sqrt(12), 2 * uniform[0]
    return tuple(part.astype(np.float32) for part in parts)


def _close_pairs(ours: np.ndarray, theirs: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows within `most` bits, and their distances. Candidates agree in two bytes."""
    ones = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(1, dtype=np.uint8)
    codes, count = np.zeros(0, np.int64), max(len(theirs), 1)
    for left, right in _candidates(ours, theirs):
        new = left * count + right
        if len(codes):
            new = new[codes[np.searchsorted(codes, new).clip(max=len(codes) - 1)] != new]
        distances = ones[ours[new // count] ^ theirs[new % count]].sum(axis=1)
        codes = np.sort(np.concatenate([codes, new[distances <= most]]), kind="stable")
    left, right = np.divmod(codes, count)
    return np.column_stack([left, right]), ones[ours[left] ^ theirs[right]].sum(axis=1)


def _candidates(ours: np.ndarray, theirs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    width = ours.shape[1]
    for a, b in ((a, (a + gap) % width) for gap in (1, 2) for a in range(width)):
        wanted, keys = (x[:, a].astype(np.uint16) << 8 | x[:, b] for x in (ours, theirs))
        order, sizes = np.argsort(keys, kind="stable"), np.bincount(keys, minlength=2**16)
        starts, counts = (sizes.cumsum() - sizes)[wanted], sizes[wanted].clip(max=_MOST_PER_BUCKET)
        left = np.repeat(np.arange(len(ours)), counts)
        yield left, order[np.arange(len(left)) + (starts - counts.cumsum() + counts)[left]]


def _crowd_distances(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each of ours, the distance to the eighth nearest in an even sample of theirs."""
    found = np.full(len(ours), BITS / 2)
    if len(theirs) >= _CROWD:
        sample = theirs[:: -(-len(theirs) // _CROWD_SAMPLE)]
        signs = np.unpackbits(sample, axis=1).T * np.float32(2) - 1
        for start in range(0, len(ours), 1024):
            block = np.unpackbits(ours[start : start + 1024], axis=1) * np.float32(2) - 1
            agreement = np.partition(block @ signs, -_CROWD, axis=1)[:, -_CROWD]
            found[start : start + 1024] = (BITS - agreement) / 2
    return found
