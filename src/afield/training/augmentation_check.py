"""Finding the augmentations that hide what tells the classes apart, from source images alone.

A linear probe is cross-validated on plain images and on their augmented views. Views are always
harder, and learning them is the point. But where a probe that masters the plain images loses
most of its lead over chance, the class lies in what the views change: colour, size or direction.
"""

from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from afield.heads import logistic_head
from afield.inference.scoring import Loader
from afield.methods.contract import Method
from afield.metrics.predictions import Predictions
from afield.targets import Target
from afield.training.augmentation.settings import AugmentSettings
from afield.training.head import Parts, features_of
from afield.training.loader import AugmentedLoader

COLOUR = "changes of brightness and colour"
# Each kind of change, and the values that leave it out.
KINDS: dict[str, dict[str, Any]] = {
    "flips and turns": {"flip": 0.0, "turn": False},
    COLOUR: {"jitter": 0.0, "hue": 0.0, "grayscale": 0.0},
    "crops and zooms": {"min_area": 1.0},
}
# On the scale from chance, 0, to no mistakes, 1. The last two are fractions of the plain figure.
_MASTERED, _HIDDEN, _RESTORED = 0.7, 0.45, 2 / 3
_FOLDS, _LEAST_PER_CLASS, _PENALTY, _WHITEN = 4, 8, 1e-2, 300


def harmful_changes(
    method: Method, loader: Loader, images: Parts, settings: AugmentSettings
) -> tuple[str, ...]:
    """The fewest of `KINDS` that must be left out."""

    def skill(augment: AugmentSettings | None) -> float:
        source = loader if augment is None else AugmentedLoader.of(loader, augment)
        found = features_of(method, source, images, "Checking the augmentation")
        return loader.runtime.distributed.on_main(lambda: _skill(found))

    in_use = tuple(kind for kind in KINDS if without(settings, kind) != settings)
    if not in_use or (plain := skill(None)) < _MASTERED or skill(settings) > _HIDDEN * plain:
        return ()
    for count in range(1, len(in_use)):
        for kinds in combinations(in_use, count):
            if skill(without(settings, *kinds)) > _RESTORED * plain:
                return kinds
    return in_use


def without(settings: AugmentSettings, *kinds: str) -> AugmentSettings:
    return replace(settings, **{name: x for kind in kinds for name, x in KINDS[kind].items()})


def _skill(found: list[Predictions]) -> float:
    """Cross-validated balanced accuracy, rescaled so that chance is 0."""
    if not found:
        return 0.0
    seen = Predictions.join(found)
    seen = seen.take(np.flatnonzero(np.bincount(seen.labels)[seen.labels] >= _LEAST_PER_CLASS))
    classes, labels = np.unique(seen.labels, return_inverse=True)
    if len(classes) < 2:
        return 0.0
    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS
    logits = np.empty((len(labels), len(classes)))
    for held in (folds == fold for fold in range(_FOLDS)):
        head = logistic_head(seen.features[~held], labels[~held], len(classes), _PENALTY, _WHITEN)
        logits[held] = head(seen.features[held])
    return (Target().balanced_accuracy(logits, labels) * len(classes) - 1) / (len(classes) - 1)
