import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from afield.metrics.decision import DecisionRule
from afield.targets import Target


def test_it_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    logits, labels = 3 * rng.normal(size=(200, 4)), rng.integers(0, 4, 200)
    target, expected = Target(temperature=2.0), softmax(logits / 2, axis=1)
    np.testing.assert_allclose(target.probabilities(logits), expected)
    assert target.loss(logits, labels) == pytest.approx(metrics.log_loss(labels, expected))
    balanced = metrics.balanced_accuracy_score(labels, expected.argmax(axis=1))
    assert target.balanced_accuracy(logits, labels) == pytest.approx(balanced)


def test_a_rule_decides_after_the_temperature():
    logits = np.log([[0.9, 0.1]])  # At a temperature of 2, the probabilities are 0.75 and 0.25.
    cold, warm = (Target(("a", "b"), each, DecisionRule({"b": 0.2})) for each in (1.0, 2.0))
    assert (cold.predict(logits)[0], warm.predict(logits)[0]) == (0, 1)
    assert warm.confidence(logits) == pytest.approx([0.25])
    assert warm.accuracy(logits, np.array([-1])) == 0
