"""The metrics beside scikit-learn's and known answers."""

import numpy as np
import pytest
from sklearn import metrics

from afield.metrics import predictions as scores
from afield.metrics.predictions import Predictions
from afield.targets import Target


def predictions(labels, probabilities):
    rows = len(labels)
    return Predictions(
        np.arange(rows), np.array(labels), np.log(probabilities), np.zeros((rows, 0))
    )


def test_they_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels, shares = rng.choice(3, 200, p=[0.7, 0.2, 0.1]), rng.dirichlet([1, 1, 1], 200)
    own, predicted = predictions(labels, shares), shares.argmax(axis=1)
    assert own.probabilities == pytest.approx(shares)
    assert scores.accuracy(own) == metrics.accuracy_score(labels, predicted)
    balanced = metrics.balanced_accuracy_score(labels, predicted)
    assert scores.balanced_accuracy(own) == pytest.approx(balanced)
    assert scores.log_loss(own) == pytest.approx(metrics.log_loss(labels, shares))


def test_classes_that_the_model_lacks_are_wrong():
    own = predictions([0, -1, -1], [[0.75, 0.25]] * 3)
    assert scores.accuracy(own) == pytest.approx(1 / 3)
    assert scores.calibration_error(own) == pytest.approx(0.75 - 1 / 3)


def test_a_temperature_of_two_takes_the_root_of_the_odds():
    softer = predictions([0], [[0.9, 0.1]]).under(Target(temperature=2))
    assert softer.confidence == pytest.approx([0.75])
