"""Giving a model more classes, for the labels of a site to teach it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from afield.adaptation.source import Source
from afield.data.names import name_key, tidy
from afield.errors import AfieldError
from afield.heads import Head
from afield.inference.metadata import ANOMALY
from afield.inference.novelty import FeatureStatistics, Gaussians
from afield.inference.predictor import Predictor


def with_classes(model: Predictor, names: str | Sequence[str]) -> Predictor:
    """The model with those of these classes that it lacks. It does not predict them yet.

    An anomaly detector's new classes are kinds of defect. They replace "anomaly", unless that is
    named too, and each starts as a copy of it.
    """
    names = [tidy(name).strip() for name in ([names] if isinstance(names, str) else names)]
    if not all(name and name.isprintable() for name in names):
        raise AfieldError("--add-class needs a name of printable characters.")
    wanted = {name_key(name): name for name in names}
    added = [x for key, x in wanted.items() if key not in map(name_key, model.classes)]
    if not added:
        return model
    model.require_one_label("Adding a class")
    metadata, rows, classes = model.metadata, [*range(len(model.classes))], [*model.classes]
    like = None
    if metadata.is_detector:
        like = classes.index(ANOMALY)
        if ANOMALY not in wanted:
            del rows[like], classes[like]

    def grown(array: np.ndarray) -> np.ndarray:
        new = np.zeros((len(added), *array.shape[1:]), array.dtype)
        return np.concatenate([array[rows], new])

    def gaussians(old: Gaussians) -> Gaussians:
        return replace(old, means=grown(old.means), counts=grown(old.counts))

    def statistics(old: FeatureStatistics | None) -> FeatureStatistics | None:
        if old is None:
            return None
        return replace(old, features=gaussians(old.features), directions=gaussians(old.directions))

    def head(old: Head) -> Head:
        return extended(old, rows, len(added), like)

    original = None if metadata.source_head is None else head(Source.of(model).head)
    prior = metadata.class_prior
    return model.derive(
        head(Source.of(model, original=False).head),
        classes=(*classes, *added),
        rule=None,
        reference=statistics(metadata.reference),
        source_head=original and np.c_[original.weight, original.bias],
        source_reference=statistics(metadata.source_reference),
        class_prior=prior and tuple(grown(np.array(prior)).tolist()),
    )


def extended(head: Head, rows: Sequence[int], count: int, like: int | None = None) -> Head:
    """These rows of the head, and `count` more that never win: below row `like`, or the mean."""
    table = np.c_[head.weight, head.bias]
    new = np.tile(table.mean(axis=0) if like is None else table[like], (count, 1))
    new[:, -1] -= like is None or like in rows
    table = np.vstack([table[list(rows)], new])
    return Head(table[:, :-1], table[:, -1])
