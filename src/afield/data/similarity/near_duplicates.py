"""Near-duplicates: candidates from nearest neighbours, confirmed by aligning their pixels."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from afield.data.catalogue import Catalogue
from afield.data.images.preprocess import Preprocessing
from afield.data.loading.threads import chunks, default_threads, map_batches, or_error
from afield.data.settings import DataSettings
from afield.data.similarity.alignment import SIDE, likeness
from afield.data.similarity.neighbours import neighbour_pairs
from afield.data.stores import FileStore

# A pair is a copy if it is very alike, or fairly alike while neither image has a look-alike.
_VERY_ALIKE, _FAIRLY_ALIKE, _LOOK_ALIKE = 0.92, 0.8, 0.6
_NEIGHBOURS = 4
_LAYOUT_SIDE = 6


class NearDuplicates(NamedTuple):
    """Pairs of positions, and how alike each is."""

    pairs: np.ndarray
    likeness: np.ndarray


def thumbnail(image: Image.Image) -> np.ndarray:
    """What is kept of an image to compare it."""
    return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def find_near_duplicates(
    thumbnails: np.ndarray, digests: np.ndarray, features: np.ndarray | None = None
) -> NearDuplicates:
    """The pairs that show one picture. Of identical files, only the first takes part.

    Candidates are near in their coarse layout of light and dark, or in `features`.
    """
    own = np.unique(digests, return_index=True)[1]  # In order of content, not of location.
    block = SIDE // _LAYOUT_SIDE
    layouts = thumbnails.reshape(-1, _LAYOUT_SIDE, block, _LAYOUT_SIDE, block)
    layouts = layouts.mean((2, 4), dtype=np.float32).reshape(len(thumbnails), -1)[own]
    candidates = [neighbour_pairs(layouts - layouts.mean(axis=1, keepdims=True), _NEIGHBOURS)]
    if features is not None:
        candidates.append(neighbour_pairs((features - features.mean(axis=0))[own], _NEIGHBOURS))
    pairs = own[np.unique(np.concatenate(candidates), axis=0)]
    scores = likeness(thumbnails, pairs)
    look_alikes = pairs[(scores >= _LOOK_ALIKE) & (scores < _FAIRLY_ALIKE)]
    is_copy = scores >= np.where(
        np.isin(pairs, look_alikes).any(axis=1), _VERY_ALIKE, _FAIRLY_ALIKE
    )
    return NearDuplicates(np.sort(pairs[is_copy]), scores[is_copy])


def linked_digests(digests: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The digests, with the lowest one standing for all the images that `pairs` connect."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    distinct, nodes = np.unique(digests, return_inverse=True)
    links = coo_array((np.ones(len(pairs)), tuple(nodes[pairs.T])), shape=(len(distinct),) * 2)
    components = connected_components(links, directed=False)[1]
    _, lowest, component_of = np.unique(components, return_index=True, return_inverse=True)
    return distinct[lowest[component_of[nodes]]]


def read_thumbnails(
    catalogue: Catalogue, indices: np.ndarray, settings: DataSettings
) -> np.ndarray:
    """The thumbnails of catalogued images. An unreadable one is blank, and matches nothing."""
    how = Preprocessing(SIDE, settings.intensity, settings.channels)

    @or_error
    def read(index: int) -> np.ndarray:
        return thumbnail(how.read(catalogue.source(index)))

    threads = default_threads() if isinstance(catalogue.store, FileStore) else 0
    thumbnails = np.zeros((len(indices), SIDE, SIDE), np.uint8)
    batches = map_batches(read, chunks(indices.tolist(), 256), threads)
    for place, result in enumerate(result for _, results in batches for result in results):
        if isinstance(result, np.ndarray):
            thumbnails[place] = result
    return thumbnails
