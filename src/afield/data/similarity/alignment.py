"""Whether two thumbnails show the same picture, once one is stretched and shifted onto the other.

Features alone cannot tell a copy from another X-ray of the same kind; aligned pixels can.
"""

from functools import cache

import numpy as np

SIDE = 48
# From coarse to fine: the side, the Gauss-Newton steps, and the least correlation to go on with.
_LEVELS = ((12, 7, 0.8), (24, 4, 0.85), (SIDE, 3, 0.85))
_MOST_STRETCH, _MOST_SHIFT = 1.45, 0.35
_TILE = 8
# Detail fainter than this, against the picture's own contrast, is noise from compression.
_FAINT = 0.004
_BATCH = 256


def likeness(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Per pair of SIDE × SIDE grey thumbnails, how well their detail agrees, up to 1."""
    batches = (pairs[start : start + _BATCH] for start in range(0, len(pairs), _BATCH))
    return np.concatenate([np.zeros(0), *(_compare(*thumbnails[each.T]) for each in batches)])


def _compare(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    scores, alive = np.zeros(len(first)), np.arange(len(first))
    warp = np.tile(np.array([[1, 0], [1, 0]], np.float32), (len(first), 1, 1))
    for side, steps, least in _LEVELS:
        shrink = _smoothing(side, 0.6)
        moving, fixed = (
            shrink @ each[alive].astype(np.float32) @ shrink.T for each in (first, second)
        )
        for _ in range(steps):
            warp = _improved(warp, *_overlaid(moving, fixed, warp))
        moved, fixed, overlap = _overlaid(moving, fixed, warp)
        goes_on = (moved * fixed * overlap).sum((1, 2)) >= least * overlap.sum((1, 2))
        alive, warp = alive[goes_on], warp[goes_on]
        if not len(alive):
            return scores
    scores[alive] = _agreement(moved[goes_on], fixed[goes_on], overlap[goes_on])
    return scores


@cache
def _smoothing(side: int, spread: float) -> np.ndarray:
    """The matrix that blurs a thumbnail's axis and resamples it to `side`."""
    distances = (np.arange(SIDE) + 0.5) * side / SIDE - (np.arange(side)[:, None] + 0.5)
    weights = np.exp(-0.5 * (distances / spread) ** 2)
    weights[weights < 1e-6] = 0  # Denormal numbers would slow the products down.
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _axis(side: int) -> np.ndarray:
    """The centres of the pixels, where the edges are -1 and 1."""
    return (np.arange(side, dtype=np.float32) * 2 + 1) / side - 1


def _overlaid(
    moving: np.ndarray, fixed: np.ndarray, warp: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`moving` after the warp, and `fixed`, both standardised where they overlap; and where.

    A warp is a stretch and a shift for each axis.
    """
    side = fixed.shape[1]
    places = (warp[..., :1] * _axis(side) + warp[..., 1:] + 1) * (side / 2) - 0.5
    inside = ((places > -0.5) & (places < side - 0.5)).astype(np.float32)
    distances = places.clip(0, side - 1)[..., None] - np.arange(side, dtype=np.float32)
    weights = np.maximum(1 - np.abs(distances), 0)
    moved = weights[:, 0] @ moving @ weights[:, 1].transpose(0, 2, 1)
    overlap = inside[:, 0, :, None] * inside[:, 1, None, :]
    return _standardised(moved, overlap), _standardised(fixed, overlap), overlap


def _standardised(images: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    area = overlap.sum((1, 2), keepdims=True)
    centred = images - (images * overlap).sum((1, 2), keepdims=True) / area
    return centred / np.sqrt((centred**2 * overlap).sum((1, 2), keepdims=True) / area + 0.1)


def _improved(
    warp: np.ndarray, moved: np.ndarray, fixed: np.ndarray, overlap: np.ndarray
) -> np.ndarray:
    """One Gauss-Newton step on the squared difference."""
    count, side = fixed.shape[:2]
    down, across = (g * overlap * (side / 4) for g in np.gradient(moved + fixed, axis=(1, 2)))
    axis = _axis(side)
    slopes = np.stack([down * axis[:, None], down, across * axis, across], 1).reshape(count, 4, -1)
    curvature = slopes @ slopes.transpose(0, 2, 1)
    curvature += np.eye(4) * (1 + 1e-4 * curvature.max((1, 2), keepdims=True))
    step = np.linalg.solve(curvature, slopes @ (fixed - moved).reshape(count, -1, 1))
    warp = warp + warp[..., :1] * step.reshape(count, 2, 2)
    limits = np.array([[1 / _MOST_STRETCH, -_MOST_SHIFT], [_MOST_STRETCH, _MOST_SHIFT]], np.float32)
    return warp.clip(limits[0], limits[1])


def _agreement(moved: np.ndarray, fixed: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """The lower of the detail's correlation overall, and in the worse tiles.

    Frames, captions and backgrounds that different images share would carry the first alone.
    """
    blur = _smoothing(SIDE, 2.0)
    coverage = np.maximum(blur @ overlap @ blur.T, 1e-6)
    first, second = (
        (x - blur @ (x * overlap) @ blur.T / coverage) * overlap for x in (moved, fixed)
    )

    def by_tile(values: np.ndarray) -> np.ndarray:
        tiles = values.reshape(len(values), SIDE // _TILE, _TILE, SIDE // _TILE, _TILE)
        return tiles.mean((2, 4)).reshape(len(values), -1)

    shared, total = by_tile(2 * first * second), by_tile(first**2 + second**2)
    overall = shared.sum(axis=1) / np.maximum(total.sum(axis=1), 1e-6)
    return np.minimum(overall, np.quantile((shared + _FAINT) / (total + _FAINT), 0.1, axis=1))
