"""Refitting the head after fine-tuning, so that it ignores what varies within a class.

Features are whitened by their scatter within classes, as in regularised linear discriminant
analysis. That scatter includes the differences between sources and between an image and its camera
view, so the head leans on the directions that neither of them moves.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from afield.data.loading.augment import AugmentSettings
from afield.inference.scoring import Loader, predict_split
from afield.methods.contract import Method
from afield.metrics.predictions import Predictions
from afield.seeds import stream
from afield.training.head import even_sample, fit_head, head_sample, logistic_head, set_head
from afield.training.settings import HeadSettings

# Whitening magnifies the faint directions, so the head needs a stronger penalty than the probe.
_PENALTY_FACTOR = 10


def start_head(
    method: Method,
    loader: Loader,
    sources: Mapping[str, np.ndarray],
    settings: HeadSettings,
    augment: AugmentSettings,
    seed: int,
) -> None:
    """Fit the head that fine-tuning starts from.

    A probe of plain images is confidently wrong on camera views, and the backbone's quickest
    answer to that is to shrink its features. So a run with such views starts from a head for them.
    """
    if settings.whiten and augment.camera:
        refit_head(method, loader, sources, settings, augment, seed)
    else:
        fit_head(method, loader, sources, settings, seed)


def refit_head(
    method: Method,
    loader: Loader,
    sources: Mapping[str, np.ndarray],
    settings: HeadSettings,
    augment: AugmentSettings,
    seed: int,
) -> None:
    """Fit the head to the probe's images and to camera views of `settings.views` of them."""
    sample = head_sample(sources, loader.labels, method.task.num_classes, settings, seed)
    viewed = even_sample(sample, loader.labels, settings.views, stream(seed, "views"))
    camera = replace(augment, camera=True, place="host")
    found = [
        predict_split(method, loader, parts, "Refitting the head", features=True, augment=view)
        for parts, view in ((sample, None), (viewed, camera))
    ]
    if not (parts := [each for by_domain in found for each in by_domain.values()]):
        return
    seen, classes = Predictions.join(parts), method.task.num_classes

    def solve() -> tuple[np.ndarray, np.ndarray]:
        features = np.nan_to_num(seen.features.astype(np.float64))
        whiten = within_class_whitening(features, seen.labels, settings.whiten)
        penalty = _PENALTY_FACTOR * settings.penalty
        weight, bias = logistic_head(features @ whiten, seen.labels, classes, penalty)
        return weight @ whiten, bias

    set_head(method, *loader.runtime.distributed.on_main(solve))


def within_class_whitening(features: np.ndarray, labels: np.ndarray, strength: float) -> np.ndarray:
    """The symmetric matrix (I + strength × S / trace S)^−½, S being the within-class scatter."""
    residuals = features.copy()
    for label in np.unique(labels):
        residuals[labels == label] -= features[labels == label].mean(axis=0)
    _, singular, directions = np.linalg.svd(residuals, full_matrices=False)
    shares = singular**2 / ((singular**2).sum() or 1)
    change = (1 + strength * shares) ** -0.5 - 1
    return np.eye(features.shape[1]) + (directions.T * change) @ directions


def is_clearly_worse(new: float, old: float, images: int) -> bool:
    """Whether accuracy fell by two standard errors, as it does where a view changes the label."""
    smoothed = (old * images + 1) / (images + 2)
    return new < old - 2 * math.sqrt(smoothed * (1 - smoothed) / images)
