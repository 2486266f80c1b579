"""Metrics, each a function of predictions."""

from statistics import fmean

import numpy as np

from afield.metrics.calibration import binned_error, reliability
from afield.metrics.predictions import Predictions
from afield.targets import Target


def accuracy(predictions: Predictions) -> float:
    return float(np.mean(predictions.correct))


def class_accuracy(predictions: Predictions, classes: np.ndarray | None = None) -> dict[int, float]:
    """The recall of each class. `classes` tells apart those that the model lacks, by image."""
    present, rows = np.unique(
        predictions.labels if classes is None else classes, return_inverse=True
    )
    recalls = np.bincount(rows, predictions.correct) / np.bincount(rows)
    return dict(zip(present.tolist(), recalls.tolist(), strict=True))


def balanced_accuracy(predictions: Predictions, classes: np.ndarray | None = None) -> float:
    """The mean of `class_accuracy`."""
    return fmean(class_accuracy(predictions, classes).values())


def log_loss(predictions: Predictions) -> float:
    """The mean cross-entropy. An image of a class that the model lacks adds nothing."""
    return Target().loss(predictions.logits, predictions.labels)


def calibration_error(predictions: Predictions) -> float:
    """The expected calibration error (ECE), over ten bins of confidence."""
    return binned_error(reliability(predictions.confidence, predictions.correct))
