import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn import metrics

from afield.heads import Head, logistic_head, sigmoid_refit
from afield.metrics.multi_label import average_precision, fit_thresholds, multi_label_scores


def test_scores_equal_scikit_learns_on_the_known_labels():
    rng = np.random.default_rng(0)
    labels = rng.choice([-1, 0, 0, 1], (200, 3))
    probabilities = expit(labels + rng.normal(size=labels.shape)).round(1)
    present = probabilities > 0.6
    found = multi_label_scores(labels, present, probabilities, np.zeros(200, int), "abc")
    for name, score, values in (
        ("average_precision", metrics.average_precision_score, probabilities),
        ("auroc", metrics.roc_auc_score, probabilities),
        ("macro_f1", metrics.f1_score, present),
        ("balanced_accuracy", metrics.balanced_accuracy_score, present),
    ):
        each = [score(y[y >= 0], x[y >= 0]) for y, x in zip(labels.T, values.T, strict=True)]
        assert found[name] == pytest.approx(np.mean(each))


@pytest.mark.parametrize(("rate", "gap"), [(0.05, 1.5), (0.3, 1), (0.3, 3)])
def test_the_interval_of_average_precision_covers(rate, gap):
    rng = np.random.default_rng(0)

    def estimate(count):
        positive = rng.random(count) < rate
        scores = gap * positive + rng.normal(size=count)
        return average_precision(positive, ~positive, scores, np.arange(count))

    truth = estimate(200_000).value
    ends = np.array([estimate(300).interval() for _ in range(300)])
    assert 0.92 < np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) < 1


def test_a_threshold_is_half_of_the_best_f1_for_true_probabilities():
    """Lipton, Elkan and Naryanaswamy (2014)."""
    rng = np.random.default_rng(0)
    logits = rng.normal(-3, 3, (20_000, 2))
    labels = (rng.random(logits.shape) < expit(logits)).astype(int)
    labels[4:, 1] = -1
    fitted, too_few = fit_thresholds(logits, labels)
    best = metrics.f1_score(labels[:, 0], logits[:, 0] > logit(fitted))
    assert (fitted, too_few) == (pytest.approx(best / 2, abs=0.05), 0.5)


def test_a_refit_finds_the_true_head_and_keeps_what_has_no_labels():
    rng = np.random.default_rng(0)
    features, prior = rng.normal(2, 1, (5000, 3)), Head(np.ones((2, 3)), np.ones(2))
    labels = np.c_[rng.random(5000) < expit(features @ [1, -1, 0] - 0.5), -np.ones(5000)]
    head = sigmoid_refit(prior, features, labels, 0.03)
    assert head.weight == pytest.approx(np.array([[1, -1, 0], [1, 1, 1]]), abs=0.1)
    assert head.bias == pytest.approx([-0.5, 1], abs=0.3)


def test_a_strong_penalty_leaves_the_boundary_of_a_rare_label_in_place():
    rng = np.random.default_rng(0)
    labels = (rng.random((20_000, 1)) < 0.1).astype(int)
    head = logistic_head(3 * labels + rng.normal(size=labels.shape), labels, 1, penalty=1)
    assert (-head.bias / head.weight).item() == pytest.approx(1.5 + np.log(9) / 3, abs=0.05)
