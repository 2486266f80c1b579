"""Linear heads, fitted on arrays of features. Nothing here imports torch."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Head:
    """A linear head: `weight` is classes × width."""

    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + self.bias

    def scaled(self, factor: float) -> "Head":
        return Head(factor * self.weight, factor * self.bias)

    def shifted(self, offsets: np.ndarray) -> "Head":
        return Head(self.weight, self.bias + offsets)


def logistic_head(
    features: np.ndarray, labels: np.ndarray, num_classes: int, penalty: float, whiten: float = 0
) -> Head:
    """The head that minimises class-balanced cross-entropy + penalty / 2 × |weight|².

    The penalty applies to features scaled to a total variance of 1, so it suits any backbone.
    `labels` that are images × classes get a binary head for each class, on its known images.
    With `whiten`, they are first whitened by their scatter within classes, as in regularised
    linear discriminant analysis, so the head leans on what varies least within a class.
    """
    from sklearn.linear_model import LogisticRegression

    features = np.nan_to_num(features.astype(np.float64))
    if whiten:
        whitening = within_class_whitening(features, labels, whiten)
        head = logistic_head(features @ whitening, labels, num_classes, penalty)
        return Head(head.weight @ whitening, head.bias)
    weight, bias = np.zeros((num_classes, features.shape[1])), np.zeros(num_classes)
    if labels.ndim == 2:
        for label, column in enumerate(labels.T):
            weight[label], bias[label] = _binary(
                features[column >= 0], column[column >= 0], penalty
            )
        return Head(weight, bias)
    if len(seen := np.unique(labels)) < 2:
        return Head(weight, bias)
    mean, scale = features.mean(axis=0), np.sqrt(features.var(axis=0).sum()) or 1.0
    # For two classes scikit-learn fits one row, the difference of the two here.
    rows = np.array([[-0.5], [0.5]]) if len(seen) == 2 else np.eye(len(seen))
    strength = (2 if len(seen) == 2 else 1) / (penalty * len(labels))
    regression = LogisticRegression(C=strength, class_weight="balanced", max_iter=500, tol=1e-6)
    with warnings.catch_warnings():
        # Neither full convergence nor few images per class matter under this penalty.
        warnings.simplefilter("ignore", UserWarning)
        regression.fit((features - mean) / scale, labels)
    weight[seen] = rows @ regression.coef_ / scale
    bias[:] = -np.log(len(labels))  # A class with no training image starts as unlikely.
    bias[seen] = rows @ regression.intercept_ - weight[seen] @ mean
    return Head(weight, bias)


def _binary(features: np.ndarray, labels: np.ndarray, penalty: float) -> tuple[np.ndarray, float]:
    """The weight and bias of one logit, which is 0 where a label is as likely as not.

    The penalty shrinks the logits, and a temperature will stretch them again. So the log-odds of
    the class prior, which undo the balancing, are shrunk as much, by linear discriminant analysis.
    """
    pair, positives = logistic_head(features, labels, 2, penalty), labels.sum()
    weight, odds = (
        pair.weight[1] - pair.weight[0],
        np.log((positives + 1) / (len(labels) - positives + 1)),
    )
    if not weight.any():
        return weight, odds
    scores = features @ weight
    means = np.bincount(labels, scores) / np.bincount(labels)
    return weight, odds * np.var(scores - means[labels]) / (means[1] - means[0]) - means.mean()


def sigmoid_refit(prior: Head, features: np.ndarray, labels: np.ndarray, penalty: float) -> Head:
    """The head with the least binary cross-entropy + penalty / 2 × |weight − prior|².

    `labels` are images × classes, with −1 where one is not known. The penalty applies to features
    scaled to a total variance of 1, and as much to the change of the logits at their mean.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    mean, scale = features.mean(axis=0), np.sqrt(features.var(axis=0).sum()) or 1.0
    # The change lies in the span of the images, which are often far fewer than the features.
    left, singular, right = np.linalg.svd((features - mean) / scale, full_matrices=False)
    design = np.c_[left * singular, np.ones(len(features))]
    start, known, truth = prior(features), labels >= 0, labels == 1

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logits = start + design @ flat.reshape(design.shape[1], -1)
        value = (np.logaddexp(0, logits) - truth * logits)[known].sum() + penalty / 2 * flat @ flat
        return value, (design.T @ (known * (expit(logits) - truth))).ravel() + penalty * flat

    zeros = np.zeros(design.shape[1] * labels.shape[1])
    found = minimize(loss, zeros, jac=True, method="L-BFGS-B").x.reshape(design.shape[1], -1)
    change = found[:-1].T @ right / scale
    return Head(prior.weight + change, prior.bias + found[-1] - change @ mean)


def ridge_solver(
    prior: Head, features: np.ndarray, weights: np.ndarray, penalty: float
) -> Callable[[np.ndarray], Head]:
    """From targets to the head with the least weighted squared error + penalty × |weight − prior|².

    The bias is free. The system is factorized once, for self-training, which changes only targets.
    """
    from scipy.linalg import cho_factor, cho_solve

    mean, roots = weights @ features / weights.sum(), np.sqrt(weights)[:, None]
    rows, predicted = roots * (features - mean), prior(features)
    is_wide = len(rows) < rows.shape[1]
    gram = rows @ rows.T if is_wide else rows.T @ rows
    factor = cho_factor(gram + penalty * np.eye(len(gram)), check_finite=False)

    def solve(targets: np.ndarray) -> Head:
        offsets = weights @ (targets - predicted) / weights.sum()
        errors = roots * (targets - predicted - offsets)
        solved = cho_solve(factor, errors if is_wide else rows.T @ errors, check_finite=False)
        change = (rows.T @ solved if is_wide else solved).T
        return Head(prior.weight + change, prior.bias + offsets - change @ mean)

    return solve


def within_class_whitening(features: np.ndarray, labels: np.ndarray, strength: float) -> np.ndarray:
    """The symmetric matrix (I + strength × S / trace S)^−½, S being the within-class scatter."""
    residuals = features.copy()
    if labels.ndim == 2:  # What the labels together leave unexplained.
        design = np.c_[labels == 1, np.ones(len(labels))]
        residuals -= design @ np.linalg.lstsq(design, features, rcond=None)[0]
    else:
        for label in np.unique(labels):
            residuals[labels == label] -= features[labels == label].mean(axis=0)
    _, singular, directions = np.linalg.svd(residuals, full_matrices=False)
    fractions = singular**2 / ((singular**2).sum() or 1)
    change = (1 + strength * fractions) ** -0.5 - 1
    return np.eye(features.shape[1]) + (directions.T * change) @ directions
