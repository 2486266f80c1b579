"""What a model remembers of its sources' features: class statistics, and no image's own."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

_MOST_AXES = 64
_IMAGES_PER_AXIS = 4
_FOLDS = 5
USUAL = 0.95


@dataclass(frozen=True)
class Gaussians:
    """They share one covariance, kept as its leading axes and isotropic noise (probabilistic PCA).

    Attributes:
        means: classes × width.
        counts: The images behind each mean. A class with none has no Gaussian.
        axes: The leading axes of the spread within classes, axes × width.
        variances: Along each axis, and last, along any other direction.
    """

    means: np.ndarray
    counts: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, labels: np.ndarray, classes: int, rank: int) -> "Gaussians":
        from sklearn.utils.extmath import randomized_svd

        counts, width = np.bincount(labels, minlength=classes), points.shape[1]
        means = np.zeros((classes, width))
        np.add.at(means, labels, points / counts[labels, None])
        freedom = max(len(labels) - int(np.count_nonzero(counts)), 1)
        spread = (points - means[labels]) / np.sqrt(freedom)
        _, lengths, axes = randomized_svd(spread, max(rank, 1), n_iter=3, random_state=0)
        variances, axes = lengths[:rank] ** 2, axes[:rank]
        rest = (np.square(spread).sum() - variances.sum()) / (width - rank)
        rest = max(rest, 1e-6 * points.var(axis=0).mean()) or 1.0
        parts = means, counts, axes, np.append(np.maximum(variances, rest), rest)
        return cls(*(np.ascontiguousarray(part, np.float32) for part in parts))

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Points in units of the spread within a class, so that distances are Mahalanobis's."""
        scales = self.variances.astype(np.float64) ** -0.5
        along = points @ self.axes.T
        return points * scales[-1] + (along * (scales[:-1] - scales[-1])) @ self.axes

    def distance(self, points: np.ndarray) -> np.ndarray:
        """To the nearest class."""
        points, centres = self.whiten(points), self.centres
        nearest = (np.square(centres).sum(axis=1) - 2 * points @ centres.T).min(axis=-1)
        return np.sqrt(np.maximum(nearest + np.square(points).sum(axis=-1), 0))

    @cached_property
    def centres(self) -> np.ndarray:
        return self.whiten(self.means[self.counts > 0])


@dataclass(frozen=True)
class FeatureStatistics:
    """Gaussians of the features, for `adapt`, and of their directions, for novelty.

    A CNN's features of an unfamiliar image are often just shorter, which brings them nearer to
    every class. So novelty leaves length out. 95% of source images are within `usual_distance`.
    An anomaly detector's network computes novelty itself, as its last feature: `ends_in_novelty`.
    """

    features: Gaussians
    directions: Gaussians
    usual_distance: float
    ends_in_novelty: bool = False

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray, classes: int) -> "FeatureStatistics":
        """The usual distance is measured on images left out, as new ones will be."""
        features = np.nan_to_num(features, posinf=0, neginf=0).astype(np.float64)
        spare = (len(labels) - len(np.unique(labels))) // _IMAGES_PER_AXIS
        rank, directions = min(_MOST_AXES, spare, features.shape[1] // 2), unit(features)
        folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS
        distances = [
            Gaussians.fit(directions[~out], labels[~out], classes, rank).distance(directions[out])
            for out in (folds == fold for fold in np.unique(folds))
            if not out.all()
        ]
        usual = float(np.quantile(np.concatenate(distances), USUAL)) if distances else 0.0
        plain, angular = (
            Gaussians.fit(each, labels, classes, rank) for each in (features, directions)
        )
        return cls(plain, angular, usual or 1.0)

    def novelty(self, features: np.ndarray) -> np.ndarray:
        """The distance to the nearest class (Lee et al., 2018), as a multiple of the usual one."""
        if self.ends_in_novelty:
            return features[..., -1].astype(np.float64)
        return self.directions.distance(unit(features)) / self.usual_distance

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"usual_distance": np.array([self.usual_distance], np.float32)}
        if self.ends_in_novelty:
            arrays["ends_in_novelty"] = np.ones(1, np.float32)
        return arrays | {
            f"{part}.{field.name}": getattr(getattr(self, part), field.name)
            for part in ("features", "directions")
            for field in fields(Gaussians)
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "FeatureStatistics":
        features, directions = (
            Gaussians(*(arrays[f"{part}.{field.name}"] for field in fields(Gaussians)))
            for part in ("features", "directions")
        )
        return cls(
            features, directions, arrays["usual_distance"].item(), "ends_in_novelty" in arrays
        )


def unit(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=-1, keepdims=True), 1e-12)
