"""A test of whether a batch of images comes from the sources. It needs no labels and no torch.

An image's residual is its features less the mean of its nearest class, whitened by the scatter
within classes. Source images' residuals point in all directions, whatever the class prior. A new
camera or style moves all its images alike, so their residuals point the same way, even where no
single image is unusual. The statistic is their mean cosine over pairs.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from afield.inference.novelty import FeatureStatistics

# With enough images any two batches differ, so agreement up to this much counts as none.
_TOLERANCE = 0.02
_STANDARD_ERRORS = 3
_MOST_IMAGES = 2000


@dataclass(frozen=True)
class BatchTest:
    """The verdict is "shifted" if `agreement` is over `limit`, which falls as images are added.

    Attributes:
        novel: The fraction of the images whose novelty is above 1. At the sources it is about 5%.
    """

    verdict: Literal["familiar", "shifted"]
    agreement: float
    limit: float
    novel: float


def compare_batch(features: np.ndarray, reference: FeatureStatistics, sources: int) -> BatchTest:
    """Test one or more rows of features against a model with this many source domains."""
    features = features[-_MOST_IMAGES:].astype(np.float64)
    count, width = features.shape
    novel = float(np.mean(reference.novelty(features) > 1))
    if count < 2:
        return BatchTest("familiar", 0.0, 1.0, novel)
    gaussians = reference.features
    known = gaussians.counts > 0
    points, centres = gaussians.whiten(features), gaussians.whiten(gaussians.means[known])
    nearest = (np.square(centres).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
    residuals = points - centres[nearest]
    residuals /= np.maximum(np.linalg.norm(residuals, axis=1, keepdims=True), 1e-12)
    pairs = count * (count - 1)
    cosines = residuals @ residuals.T
    np.fill_diagonal(cosines, 0)
    agreement = cosines.sum() / pairs
    error = np.sqrt(2 * max(np.square(cosines).sum() / pairs - agreement**2, 1 / width) / pairs)

    # Source images agree a little too. Those of one class share the error of its stored mean,
    # and those of one source share its offset, which whitening has cut down to `sources` - 1.
    sizes = np.bincount(nearest, minlength=len(centres))
    expected = np.sum(sizes * (sizes - 1) / (gaussians.counts[known] + 1)) / pairs
    expected += min(sources - 1, len(gaussians.axes)) / width
    limit = float(expected + _TOLERANCE + _STANDARD_ERRORS * error)
    return BatchTest("shifted" if agreement > limit else "familiar", float(agreement), limit, novel)
