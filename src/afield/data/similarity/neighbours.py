"""Nearest neighbours by cosine, without comparing all pairs."""

import numpy as np

# Up to this many rows, comparing all pairs is quicker than clustering.
_EXACT_UP_TO = 4096
_CELLS_SEARCHED = 8
_MOST_SIMILARITIES = 2**23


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
