"""Linear probing, the first half of LP-FT: a logistic regression on frozen features.

A random head would send noise into the pretrained backbone, and a weakly regularised one loses
several points on new domains while source validation barely shows it.
"""

import warnings
from collections.abc import Mapping

import numpy as np
import torch

from afield.inference.scoring import Loader, predict_split
from afield.methods.contract import Method
from afield.metrics.predictions import Predictions
from afield.seeds import stream
from afield.training.settings import HeadSettings

_LEAST_PER_CLASS = 10


def fit_head(
    method: Method,
    loader: Loader,
    sources: Mapping[str, np.ndarray],
    settings: HeadSettings,
    seed: int,
) -> None:
    """Give the head the weights of a linear probe on a sample of the sources."""
    sample = head_sample(sources, loader.labels, method.task.num_classes, settings, seed)
    if not (found := predict_split(method, loader, sample, "Fitting the head", features=True)):
        return
    seen, classes = Predictions.join(found.values()), method.task.num_classes
    weight, bias = loader.runtime.distributed.on_main(
        lambda: logistic_head(seen.features, seen.labels, classes, settings.penalty)
    )
    set_head(method, weight, bias)


def set_head(method: Method, weight: np.ndarray, bias: np.ndarray) -> None:
    method.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})


def head_sample(
    sources: Mapping[str, np.ndarray],
    labels: np.ndarray,
    num_classes: int,
    settings: HeadSettings,
    seed: int,
) -> dict[str, np.ndarray]:
    """The images that a head is fitted to."""
    count = max(settings.images, _LEAST_PER_CLASS * num_classes)
    return even_sample(sources, labels, count, stream(seed, "head"))


def even_sample(
    sources: Mapping[str, np.ndarray], labels: np.ndarray, count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """`count` images, spread over the classes and then the domains as evenly as they allow."""
    order = rng.permutation(sum(map(len, sources.values())))
    images = np.concatenate(list(sources.values()))[order]
    domains = np.repeat(np.arange(len(sources)), [len(part) for part in sources.values()])[order]
    by_cell = np.argsort(_rank_within(labels[images] * len(sources) + domains), kind="stable")
    chosen = by_cell[np.argsort(_rank_within(labels[images][by_cell]), kind="stable")[:count]]
    return {name: np.sort(images[chosen][domains[chosen] == i]) for i, name in enumerate(sources)}


def logistic_head(
    features: np.ndarray, labels: np.ndarray, num_classes: int, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """Weight and bias that minimise class-balanced cross-entropy + penalty / 2 × |weight|².

    The penalty applies to features scaled to a total variance of 1, so it suits any backbone.
    """
    from sklearn.linear_model import LogisticRegression

    features = np.nan_to_num(features.astype(np.float64))
    weight, bias = np.zeros((num_classes, features.shape[1])), np.zeros(num_classes)
    if len(seen := np.unique(labels)) < 2:
        return weight, bias
    mean, scale = features.mean(axis=0), np.sqrt(features.var(axis=0).sum()) or 1.0
    # For two classes scikit-learn fits one row, the difference of the two here.
    rows = np.array([[-0.5], [0.5]]) if len(seen) == 2 else np.eye(len(seen))
    strength = (2 if len(seen) == 2 else 1) / (penalty * len(labels))
    regression = LogisticRegression(C=strength, class_weight="balanced", max_iter=500, tol=1e-6)
    with warnings.catch_warnings():
        # It is only a start, so neither full convergence nor few images per class matter.
        warnings.simplefilter("ignore", UserWarning)
        regression.fit((features - mean) / scale, labels)
    weight[seen] = rows @ regression.coef_ / scale
    bias[:] = -np.log(len(labels))  # A class with no training image starts as unlikely.
    bias[seen] = rows @ regression.intercept_ - weight[seen] @ mean
    return weight, bias


def _rank_within(groups: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones are in its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
