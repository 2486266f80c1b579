"""Dealing images into the folds of a cross-validation."""

import numpy as np

from afield.seeds import stream

# Each fold is scored by a model trained on the others, so the folds' errors are correlated. Near
# chance that doubles the variance of the pooled score.
VARIANCE_INFLATION = 2.0


def deal_folds(labels: np.ndarray, groups: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Each image's fold. Images of one group stay together, and each class is spread evenly.

    Groups go, the largest first, to the fold that has least of their classes. Unlike scikit-learn's
    `StratifiedGroupKFold`, this takes classes of any size and leaves no fold empty.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)[1:]
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(sizes)[:-1])
    order = stream("folds", seed).permutation(len(sizes))
    rarity, tally = 1 / np.bincount(labels), np.zeros((count, labels.max() + 1))
    folds, totals = np.zeros(len(labels), int), np.zeros(count)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        own = labels[members[group]]
        fold = np.lexsort((totals, tally[:, own] @ rarity[own] ** 2))[0]
        folds[members[group]] = fold
        np.add.at(tally[fold], own, 1)
        totals[fold] += len(own)
    return folds
