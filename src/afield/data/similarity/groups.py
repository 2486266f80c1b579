"""Groups of images that are not independent: those of one patient, copies, and near-duplicates."""

import numpy as np

from afield.data.similarity.fingerprints import close_pairs, digests_of, find_copies

# Fingerprints this close are near-duplicates even in a crowd, as the frames of one clip are.
_NEAR_BITS = 28
# What links more than this fraction of a class, and more than two images, is its usual look.
_LARGEST_CHAIN = 2 / 3


def independent_groups(
    fingerprints: np.ndarray, groups: np.ndarray | None = None, labels: np.ndarray | None = None
) -> np.ndarray:
    """Per image a number from 0, which it shares with its group, copies and near-duplicates.

    Args:
        groups: Per image, a number for the group that the data names, or 0 for none.
        labels: Per image, its class or predicted class. A fixed camera makes all of a class alike,
            and that is no reason to make one group of it.
    """
    count, pairs = len(fingerprints), near_duplicate_pairs(fingerprints, labels)
    return components(count, pairs, *([] if groups is None else [pairs_of_equals(groups)]))


def near_duplicate_pairs(
    fingerprints: np.ndarray, labels: np.ndarray | None = None, aligned: np.ndarray | None = None
) -> np.ndarray:
    """Pairs i < j of copies and near-duplicates, but for those that chain up most of a class."""
    count = max(len(fingerprints), 1)
    labels = np.zeros(count, int) if labels is None else np.unique(labels, return_inverse=True)[1]
    # Identical files count once in their class.
    files = np.unique(digests_of(fingerprints), return_inverse=True)[1]
    own = np.unique(files * count + labels, return_index=True)[1]
    pairs = pairs_of_equals(digests_of(fingerprints))
    near = [close_pairs(fingerprints, _NEAR_BITS), *([] if aligned is None else [aligned])]
    for links in (find_copies(fingerprints, fingerprints), np.concatenate(near)):
        chains = components(count, pairs, links)
        cells, sizes = np.unique(chains[own] * count + labels[own], return_counts=True)
        limits = np.maximum(_LARGEST_CHAIN * np.bincount(labels[own])[cells % count], 2)
        too_long = np.isin(chains[links[:, 0]], cells[sizes > limits] // count)
        pairs = np.concatenate([pairs, links[~too_long]])
    return np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0)


def pairs_of_equals(keys: np.ndarray) -> np.ndarray:
    """Pairs of rows that connect those with equal keys. A key of 0 equals nothing."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.column_stack([firsts[inverse], np.arange(len(keys))])[keys != 0]


def components(count: int, *pairs: np.ndarray) -> np.ndarray:
    """For each of `count` rows a number from 0, equal for those that the pairs connect."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = np.concatenate(pairs).T
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def linked_digests(digests: np.ndarray, *pairs: np.ndarray) -> np.ndarray:
    """The digests, with the lowest one standing for all the images that the pairs connect."""
    linked = components(len(digests), pairs_of_equals(digests), *pairs)
    lowest = np.full(len(digests), digests.max(initial=0))
    np.minimum.at(lowest, linked, digests)
    return lowest[linked]
