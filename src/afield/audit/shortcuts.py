"""Shortcuts: classes that an image's size, brightness or border alone gives away."""

from typing import NamedTuple

import numpy as np

from afield.seeds import stream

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


def find_shortcut(cue: np.ndarray, labels: np.ndarray, bundles: np.ndarray) -> Shortcut | None:
    """What a small decision tree on a few numbers per image achieves out of fold."""
    from sklearn.tree import DecisionTreeClassifier

    sample = stream("audit", "shortcuts").permutation(len(labels))[:_MOST_IMAGES]
    sample = sample[np.bincount(labels[sample])[labels[sample]] >= _LEAST_PER_CLASS]
    classes, labels = np.unique(labels[sample], return_inverse=True)
    cue, folds, answers = cue[sample], _folds_of(bundles[sample], labels), np.zeros_like(labels)
    if len(classes) < 2 or not folds.any():
        return None
    for fold in np.unique(folds):
        tree = DecisionTreeClassifier(
            max_leaf_nodes=2 * len(classes) + 2,
            min_samples_leaf=4,
            class_weight="balanced",
            random_state=0,
        )
        tree.fit(cue[folds != fold], labels[folds != fold])
        answers[folds == fold] = tree.predict(cue[folds == fold])
    sizes = np.bincount(labels)
    hits = np.bincount(labels[answers == labels], minlength=len(classes))
    answered, others = np.bincount(answers, minlength=len(classes)), len(labels) - sizes
    informedness = hits / sizes - (answered - hits) / others
    rate = answered / len(labels)
    error = np.sqrt(rate * (1 - rate) * (1 / sizes + 1 / others))
    least = np.maximum(_LEAST_INFORMEDNESS, _LEAST_ERRORS * error)
    given_away = classes[informedness >= least].tolist()
    return Shortcut(given_away, (hits / sizes).mean(), 1 / len(classes)) if given_away else None


def _folds_of(bundles: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A fold per image. A bundle stays whole, and each class's bundles are dealt out in turn."""
    _, first, bundle_of = np.unique(bundles, return_index=True, return_inverse=True)
    order = np.lexsort((stream("audit", "folds").permutation(len(first)), labels[first]))
    return (np.argsort(order) % _FOLDS)[bundle_of]
