"""Metrics, each a function of predictions."""

import numpy as np

from afield.metrics.calibration import binned_error, reliability
from afield.metrics.predictions import Predictions
from afield.targets import Target


def accuracy(predictions: Predictions) -> float:
    return float(np.mean(predictions.correct))


def balanced_accuracy(predictions: Predictions) -> float:
    return Target().balanced_accuracy(predictions.logits, predictions.labels)


def log_loss(predictions: Predictions) -> float:
    """The mean cross-entropy. An image of a class that the model lacks adds nothing."""
    return Target().loss(predictions.logits, predictions.labels)


def calibration_error(predictions: Predictions) -> float:
    """The expected calibration error (ECE), over ten bins of confidence."""
    return binned_error(reliability(predictions.confidence, predictions.correct))
