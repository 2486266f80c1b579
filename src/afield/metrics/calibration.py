"""Making a confidence mean what it says, and measuring whether it does."""

from collections.abc import Sequence

import numpy as np

BINS = 10
_TEMPERATURES = (0.02, 50.0)

# One bin of confidence: its number of predictions, their summed confidence, and the right ones.
Bin = tuple[int, float, int]


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The T for which softmax(logits / T) has the least cross-entropy (Guo et al., 2017).

    As in Platt's scaling, n images count as evidence for at most (n + 1) / (n + 2). Otherwise a
    validation without a mistake would drive every confidence to 1.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    logits = logits.astype(np.float64)
    if len(labels) == 0 or not np.isfinite(logits).all() or not np.ptp(logits, axis=1).any():
        return 1.0
    own = logits[np.arange(len(labels)), labels]
    others = (logits.sum(axis=1) - own) / (logits.shape[1] - 1)
    target = own + (others - own) / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        return float(np.mean(logsumexp(scale * logits, axis=1) - scale * target))

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x))


def reliability(confidence: np.ndarray, right: np.ndarray) -> list[Bin]:
    """The predictions in ten equal ranges of confidence."""
    bins = np.minimum((np.nan_to_num(confidence) * BINS).astype(int), BINS - 1)
    counts, sums, hits = (np.bincount(bins, each, BINS) for each in (None, confidence, right))
    return [(int(n), float(s), int(h)) for n, s, h in zip(counts, sums, hits, strict=True)]


def binned_error(bins: Sequence[Bin]) -> float:
    """The expected calibration error: the gap between confidence and accuracy, over the bins."""
    return sum(abs(total - hits) for _, total, hits in bins) / sum(count for count, _, _ in bins)
