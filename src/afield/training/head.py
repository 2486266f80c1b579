"""Fitting the head on frozen features, before fine-tuning (LP-FT) and after it.

A random head would send noise into the pretrained backbone. One fitted to plain images alone is
confidently wrong on camera views, and the backbone's quickest remedy is to shrink its features.
So a whitened head also sees augmented views, and leans on the directions that they do not move.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch

from afield.heads import logistic_head
from afield.inference.scoring import Loader, predict_split
from afield.methods.contract import Method
from afield.metrics.predictions import Predictions
from afield.seeds import stream
from afield.training.augmentation.settings import AugmentSettings
from afield.training.loader import AugmentedLoader
from afield.training.settings import HeadSettings

_LEAST_PER_CLASS = 10
# Whitening magnifies the faint directions, so such a head needs a stronger penalty.
_WHITENED_PENALTY_FACTOR = 10

Parts = Mapping[str, np.ndarray]


def fit_head(
    method: Method,
    loader: Loader,
    sources: Parts,
    settings: HeadSettings,
    augment: AugmentSettings,
    seed: int,
) -> None:
    """Give the head the weights of a logistic regression on a sample of the sources."""
    classes = method.task.num_classes
    plain, viewed = head_samples(sources, loader.strata, classes, settings, seed)
    found = features_of(method, loader, plain, "Fitting the head")
    if settings.whiten:
        found += features_of(
            method, AugmentedLoader.of(loader, augment), viewed, "Fitting the head"
        )
    if not found:
        return
    seen = Predictions.join(found)
    penalty = settings.penalty * (_WHITENED_PENALTY_FACTOR if settings.whiten else 1)
    head = loader.runtime.distributed.on_main(
        lambda: logistic_head(seen.features, seen.labels, classes, penalty, settings.whiten)
    )
    method.head.load_state_dict({name: torch.tensor(each) for name, each in vars(head).items()})


def features_of(method: Method, loader: Loader, parts: Parts, title: str) -> list[Predictions]:
    return list(predict_split(method, loader, parts, title, features=True).values())


def head_samples(
    sources: Parts, labels: np.ndarray, num_classes: int, settings: HeadSettings, seed: int
) -> tuple[Parts, Parts]:
    """The images that a head is fitted to, and those of them that it also sees augmented."""
    count = max(settings.images, _LEAST_PER_CLASS * num_classes)
    plain = even_sample(sources, labels, count, stream(seed, "head"))
    return plain, even_sample(plain, labels, settings.views, stream(seed, "views"))


def is_clearly_worse(new: float, old: float, images: int) -> bool:
    """Whether accuracy fell by two standard errors."""
    smoothed = (old * images + 1) / (images + 2)
    return new < old - 2 * math.sqrt(smoothed * (1 - smoothed) / images)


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


def _rank_within(groups: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones are in its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
