"""Tuning the backbone at a site, where there are labels enough for that to beat the head alone."""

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

# From this many labels in all and of each class, tuning wins on the field suite: docs/results.md.
_LEAST_LABELS, _LEAST_PER_CLASS = 100, 10
_GOOD_ENOUGH = 0.95
_PARTS = 4


def should_tune(model: Predictor, counts: np.ndarray, head_alone: Update) -> bool:
    is_enough = counts.sum() >= _LEAST_LABELS and counts.min() >= _LEAST_PER_CLASS
    return is_enough and model.file_name == MODEL_NAME and head_alone.after.value < _GOOD_ENOUGH


def tuned_model(
    model: Predictor, source: Source, table: FeatureTable, unlabelled: np.ndarray, progress: bool
) -> Predictor:
    """A copy that is tuned on the table's images.

    Its features have moved, so its head and statistics replace those of the sources for good.
    """
    if model.file_name != MODEL_NAME:
        raise AfieldError("--tune needs the run that this ONNX file was exported from.")
    from afield.runs.tune import tune_backbone

    assert table.labels is not None
    head = refit_labelled(source, table.features.astype(float), table.labels, unlabelled)
    tuned = tune_backbone(model.derive(head), table, progress)
    features = extract_features(tuned, table, cached=False, progress=progress).features
    return tuned.derive(
        reference=FeatureStatistics.fit(features, table.labels, len(model.classes)),
        source_head=None,
        source_reference=None,
        adaptation={"tuned_on": len(table)},
    )


def tune_if_better(
    model: Predictor,
    source: Source,
    features: np.ndarray,
    table: FeatureTable,
    others: FeatureTable,
    design: dict[str, Any],
    progress: bool,
) -> tuple[tuple[Predictor, np.ndarray, Update] | None, dict[str, Any]]:
    """Tune on three quarters of the labels, and compare with the head alone on the rest.

    The head is fitted to all the labels either way. Returns the tuned model, its features and its
    update if it won, and the comparison.

    Args:
        features: The model's, of the `table` and then the `others`.
        design: The keywords of `update`.
    """
    assert table.labels is not None
    labels, rows = table.labels, np.arange(len(table))
    held_out = deal_folds(labels, design["groups"][rows], _PARTS) == 0
    if len(np.unique(labels[held_out])) < 2 or len(np.unique(labels[~held_out])) < 2:
        raise AfieldError(
            f"--tune needs {_PARTS} labels each of two classes, from different groups if there are "
            "groups, to tell whether it helps. Label more images, or pass --no-tune."
        )
    unlabelled = others.sample(UNLABELLED_IMAGES).features
    tuned = tuned_model(model, source, table.take(~held_out), unlabelled, progress)
    parts = (extract_features(tuned, x, progress=progress) for x in (table, others) if len(x))
    moved = np.concatenate([each.features for each in parts])
    test = design | {"held_out": held_out}
    alone = update(source, features, rows, labels, **test)
    found = update(Source.of(tuned), moved, rows, labels, **test | {"seen": None})
    comparison = {"before": alone.after.value, "after": found.after.value, "images": found.scored}
    comparison["gain"] = found.after.value - alone.after.value
    return (tuned, moved, found) if comparison["gain"] > 0 else None, comparison
