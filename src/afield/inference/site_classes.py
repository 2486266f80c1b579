"""Novelty at a site: how far an image is from the classes that were labelled there.

A distance from the sources takes a new site for a new class, and statistics of the site's own
images take in the unknown objects among them. So the classes come from labelled images alone, and
the others are the background. docs/results.md says how the constants were chosen.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from afield.inference.novelty import USUAL, Gaussians, unit

_MOST_AXES, _IMAGES_PER_AXIS, _FOLDS = 64, 4, 4
_WHITENING = 100  # As in `heads.within_class_whitening`.
_SOURCE_WEIGHT = 0.3  # Of the sources' class means, beside the site's.
_OUTWARD = 1.0  # How far the centre moves on, from the labelled classes through the site's mean.
_FOREIGN = 1.05  # The distance counts from this multiple of its usual value.


@dataclass(frozen=True, eq=False)
class SiteClasses:
    """A relative Mahalanobis score, on features of length 1. It is the larger of two terms.

    Attributes:
        classes: Less the `centre`. The first term is 1 − the whitened cosine to the nearest, which
            finds a new class even if the site is full of it.
        background: All the site's images. The second term is the distance from them, which finds
            a wholly foreign image, whatever its direction.
        scales: What the two terms are divided by.
        of_rule: Whether it was fitted on calibration images, so that it goes when their rule does.
    """

    classes: Gaussians
    centre: np.ndarray
    background: Gaussians
    scales: np.ndarray
    of_rule: bool = False

    @classmethod
    def fit(
        cls, features: np.ndarray, classes: np.ndarray, labelled: int, source: Gaussians | None
    ) -> Self | None:
        """None unless two classes have two labels each.

        Args:
            features: Of the site's images. The first `labelled` have labels.
            classes: Their labels, and then the others' predictions.
            source: The Gaussians of the sources' directions.
        """
        points, known = unit(features.astype(np.float64)), np.arange(len(features)) < labelled
        if np.sum(np.bincount(classes[known]) > 1) < 2:
            return None
        # Each image is scored without itself, as a new image will be.
        folds = np.argsort(np.lexsort((classes, ~known))) % _FOLDS
        terms = np.zeros((len(points), 2))
        for out in (folds == fold for fold in range(_FOLDS)):
            without = cls._fit(points[~out], classes[~out], known[~out], source)
            terms[out] = without._terms(points[out])
        # The usual angle is that of labelled images, since the others may be of any class.
        usual = np.quantile(terms[known, 0], USUAL), _FOREIGN * np.quantile(terms[:, 1], USUAL)
        scales = np.maximum(usual, 1e-3)
        scales *= np.quantile((terms / scales).max(axis=1), USUAL) or 1
        return replace(cls._fit(points, classes, known, source), scales=scales.astype(np.float32))

    @classmethod
    def _fit(
        cls, points: np.ndarray, classes: np.ndarray, known: np.ndarray, source: Gaussians | None
    ) -> Self:
        from sklearn.utils.extmath import randomized_svd

        present, classes = np.unique(classes, return_inverse=True)
        # A class with no label is where its predictions are.
        used = known | ~np.isin(classes, classes[known])
        members = classes == np.arange(len(present))[:, None]
        means, overall = (x @ points / x.sum(axis=1)[:, None] for x in (members & used, members))
        # Classes weigh alike, or a very common one would be at the centre and have no direction.
        centre = overall.mean(axis=0) + _OUTWARD * (overall - means).mean(axis=0)
        scatter = [(points - means[classes])[known]]
        if source is not None:
            scatter.append(source.axes * np.sqrt(source.variances[:-1, None]))
            if (shared := source.counts[present] > 0).any():
                own = source.means[present[shared]]
                means[shared] += _SOURCE_WEIGHT * (own - own.mean(axis=0))
        rows = np.vstack([each / (np.linalg.norm(each) or 1) for each in scatter])
        rank = min(_MOST_AXES, *rows.shape)
        _, lengths, axes = randomized_svd(rows, rank, n_iter=2, random_state=0)
        variances = np.append(1 + _WHITENING * lengths**2 / len(scatter), 1)
        parts = means - centre, np.ones(len(means)), axes, variances
        gaussians = Gaussians(*(np.ascontiguousarray(each, np.float32) for each in parts))
        rank = min(_MOST_AXES, len(points) // _IMAGES_PER_AXIS, points.shape[1] // 2)
        background = Gaussians.fit(points, np.zeros_like(classes), 1, rank)
        return cls(gaussians, centre.astype(np.float32), background, np.ones(2))

    def novelty(self, features: np.ndarray) -> np.ndarray:
        """As a multiple of the value that 95% of the site's images stayed within."""
        return (self._terms(unit(features.astype(np.float64))) / self.scales).max(axis=-1)

    def _terms(self, points: np.ndarray) -> np.ndarray:
        cosines = unit(self.classes.whiten(points - self.centre)) @ unit(self.classes.centres).T
        return np.stack([1 - cosines.max(axis=-1), self.background.distance(points)], axis=-1)

    def to_arrays(self) -> dict[str, np.ndarray]:
        of_rule = np.array([self.of_rule], np.float32)
        return {"centre": self.centre, "scales": self.scales, "of_rule": of_rule} | {
            f"{part}.{field.name}": getattr(getattr(self, part), field.name)
            for part in ("classes", "background")
            for field in fields(Gaussians)
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        classes, background = (
            Gaussians(*(arrays[f"{part}.{field.name}"] for field in fields(Gaussians)))
            for part in ("classes", "background")
        )
        of_rule = bool(arrays["of_rule"].item())
        return cls(classes, arrays["centre"], background, arrays["scales"], of_rule)
