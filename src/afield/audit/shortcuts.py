"""Shortcuts: classes that an image's size, brightness or border alone gives away."""

import os
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from afield.data.images.decode import stated_size
from afield.data.images.read import open_binary
from afield.metrics.folds import deal_folds
from afield.seeds import stream

# Which of the numbers from `measure_cues` each cue has.
CUES = {"size": slice(0, 3), "brightness": slice(3, 4), "border": slice(4, 8)}
# A class is given away if its recall exceeds the rate of false alarms for it by this much,
# and by this many of the standard errors that guessing would have.
_LEAST_INFORMEDNESS, _LEAST_ERRORS = 0.5, 4
_LEAST_PER_CLASS = 10
_FOLDS = 5
_MOST_IMAGES = 20_000


class Shortcut(NamedTuple):
    """The classes that a cue gives away, and its balanced accuracy over all, against chance."""

    classes: list[int]
    accuracy: float
    chance: float


def measure_cues(image: Image.Image, source: Any) -> list[float]:
    """The size, the mean brightness, and the colour and spread of the outer 4%."""
    width, height = image.size
    if isinstance(source, str | bytes | os.PathLike):  # A large JPEG is decoded at a reduced size.
        with suppress(Exception), open_binary(source) as file:
            width, height = stated_size(file)
    pixels = np.asarray(image.resize((100, 100), Image.Resampling.BILINEAR))
    border = pixels[np.pad(np.zeros((92, 92), bool), 4, constant_values=True)]
    return [width, height, width / height, pixels.mean(), *border.mean(0), border.mean(1).std()]


def find_shortcut(cue: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Shortcut | None:
    """What a small decision tree on a few numbers per image achieves out of fold."""
    from sklearn.tree import DecisionTreeClassifier

    sample = stream("audit", "shortcuts").permutation(len(labels))[:_MOST_IMAGES]
    sample = sample[np.bincount(labels[sample])[labels[sample]] >= _LEAST_PER_CLASS]
    classes, labels = np.unique(labels[sample], return_inverse=True)
    if len(classes) < 2 or not (folds := deal_folds(labels, groups[sample], _FOLDS)).any():
        return None
    cue, predicted = cue[sample], np.zeros_like(labels)
    for fold in np.unique(folds):
        tree = DecisionTreeClassifier(
            max_leaf_nodes=2 * len(classes) + 2,
            min_samples_leaf=4,
            class_weight="balanced",
            random_state=0,
        )
        tree.fit(cue[folds != fold], labels[folds != fold])
        predicted[folds == fold] = tree.predict(cue[folds == fold])
    sizes = np.bincount(labels)
    hits = np.bincount(labels[predicted == labels], minlength=len(classes))
    called, others = np.bincount(predicted, minlength=len(classes)), len(labels) - sizes
    informedness = hits / sizes - (called - hits) / others
    rate = called / len(labels)
    error = np.sqrt(rate * (1 - rate) * (1 / sizes + 1 / others))
    least = np.maximum(_LEAST_INFORMEDNESS, _LEAST_ERRORS * error)
    given_away = classes[informedness >= least].tolist()
    return Shortcut(given_away, (hits / sizes).mean(), 1 / len(classes)) if given_away else None
