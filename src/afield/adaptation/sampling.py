"""Choosing the images that are most worth labelling."""

import numpy as np

# The weight of the model's answers, beside that of how the images look.
_ANSWERS = 0.7


def pick_to_label(features: np.ndarray, logits: np.ndarray, count: int) -> list[int]:
    """`count` rows that together stand for the batch, the most useful first.

    Each pick is the image that most lowers everyone's distance to their nearest pick (greedy
    k-medoids). Uncertainty is no guide, since a shift has misplaced the boundary.
    """
    looks, answers = (each - each.mean(axis=0, dtype=float) for each in (features, logits))
    answers -= answers.mean(axis=1, keepdims=True)
    looks /= np.maximum(np.linalg.norm(looks, axis=1, keepdims=True), 1e-12)
    answers *= _ANSWERS / (np.sqrt(np.square(answers).sum(axis=1).mean()) or 1.0)
    points = np.hstack([looks, answers]).astype(np.float32)
    lengths = np.square(points).sum(axis=1)
    distances = lengths[:, None] + lengths - 2 * points @ points.T
    nearest, picked = np.full(len(points), distances.max()), list[int]()
    for _ in range(min(count, len(points))):
        remaining = np.minimum(distances, nearest).sum(axis=1)
        remaining[picked] = np.inf
        picked.append(int(remaining.argmin()))
        nearest = np.minimum(nearest, distances[picked[-1]])
    return picked
