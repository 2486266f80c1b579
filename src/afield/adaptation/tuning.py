"""Tuning the backbone at a site, where there are labels enough for that to beat the head alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from afield.adaptation.refit import refit_labelled
from afield.adaptation.source import Source
from afield.adaptation.update import UNLABELLED_IMAGES, Update, update
from afield.errors import AfieldError
from afield.inference.features import FeatureTable, extract_features
from afield.inference.novelty import FeatureStatistics
from afield.inference.predictor import Predictor
from afield.metrics.folds import deal_folds
from afield.storage.run_folder import MODEL_NAME
from afield.targets import Target

# benchmarks/site_tuning.py shows from how many labels a class tuning wins, and that it memorises
# a class with far fewer than the others, which then loses its recall.
_MEAN_PER_CLASS, _LEAST_OF_MEAN = 20, 0.5
_GOOD_ENOUGH = 0.95
_PARTS = 4


def should_tune(model: Predictor, counts: np.ndarray, head_alone: Update) -> bool:
    is_enough = counts.mean() >= _MEAN_PER_CLASS and counts.min() >= _LEAST_OF_MEAN * counts.mean()
    can_tune = model.file_name == MODEL_NAME and not model.metadata.is_detector
    can_tune &= model.metadata.pooling is None
    return is_enough and can_tune and head_alone.after.value < _GOOD_ENOUGH


@dataclass(frozen=True, eq=False)
class Tuned:
    """A tuned model, its features and update, and the head alone on the same held-out labels."""

    model: Predictor
    features: np.ndarray
    update: Update
    head_alone: Update

    @property
    def gain(self) -> float:
        return self.update.after.value - self.head_alone.after.value


def try_tuning(
    model: Predictor,
    source: Source,
    table: FeatureTable,
    others: FeatureTable,
    design: dict[str, Any],
    progress: bool,
) -> Tuned:
    """Tune on three quarters of the labels and score on the rest. The head is fitted to them all.

    Args:
        others: The site's unlabelled images. Features are of the `table` and then of these.
        design: The keywords of `update`.
    """
    model.require_whole_images("--tune")
    if model.file_name != MODEL_NAME:
        raise AfieldError("--tune needs the run that this ONNX file was exported from.")
    from afield.runs.tune import tune_backbone

    assert table.labels is not None
    labels, rows = table.labels, np.arange(len(table))
    held_out = deal_folds(labels, design["groups"][rows], _PARTS) == 0
    if len(np.unique(labels[held_out])) < 2 or len(np.unique(labels[~held_out])) < 2:
        raise AfieldError(
            f"--tune needs {_PARTS} labels each of two classes, from different groups if there are "
            "groups, to tell whether it helps. Label more images, or pass --no-tune."
        )
    known, unlabelled = table.features[~held_out], others.sample(UNLABELLED_IMAGES).features
    head = refit_labelled(source, known.astype(float), labels[~held_out], unlabelled)
    tuned = tune_backbone(model.derive(head), table.take(~held_out), progress)
    parts = (extract_features(tuned, x, progress=progress) for x in (table, others) if len(x))
    moved = np.concatenate([each.features for each in parts])
    # The features have moved, so the sources' head and statistics are void for good.
    classes = np.append(labels, Target().predict(head(moved[len(table) :])))
    tuned = tuned.derive(
        reference=FeatureStatistics.fit(moved, classes, len(model.classes)),
        source_head=None,
        source_reference=None,
        adaptation={"tuned_on": int((~held_out).sum())},
    )
    test: dict[str, Any] = design | {"held_out": held_out}
    features = np.vstack([table.features, others.features])
    unseen: dict[str, Any] = test | {"seen": None}
    found = update(Source.of(tuned), moved, rows, labels, **unseen)
    return Tuned(tuned, moved, found, update(source, features, rows, labels, **test))
