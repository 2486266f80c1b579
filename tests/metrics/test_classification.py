import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics

from afield.metrics.classification import classification_scores, paired_difference
from afield.metrics.folds import deal_folds


def draw(rng, patients, each, classes=3):
    """A patient's images share a class and most of their noise."""
    groups = np.repeat(np.arange(1, patients + 1), each)
    truth = groups % classes
    noise = rng.normal(size=(patients, classes))[groups - 1] + rng.normal(
        0, 0.3, (len(truth), classes)
    )
    shares = softmax(1.5 * np.eye(classes)[truth] + noise, axis=1)
    return truth, shares.argmax(axis=1), shares, groups


def test_the_figures_are_scikit_learns():
    truth, answers, shares, groups = draw(np.random.default_rng(0), 90, 1)
    found = classification_scores(truth, answers, shares, 0 * groups, "abc")
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(truth, shares, multi_class="ovr"))
    report = metrics.classification_report(truth, answers, target_names=[*"abc"], output_dict=True)
    assert found["macro_f1"] == pytest.approx(report["macro avg"]["f1-score"])
    for name, ((tn, fp), _) in zip(
        "abc", metrics.multilabel_confusion_matrix(truth, answers), strict=True
    ):
        own = [found["by_class"][name][key] for key in ("sensitivity", "precision", "specificity")]
        assert own == pytest.approx(
            [report[name]["recall"], report[name]["precision"], tn / (tn + fp)]
        )
    table = [[found["confusion"][t].get(a, 0) for a in "abc"] for t in "abc"]
    assert table == metrics.confusion_matrix(truth, answers).tolist()
    exact = stats.binomtest(int(np.sum(truth == answers)), 90).proportion_ci()
    assert found["interval"]["accuracy"] == pytest.approx(tuple(exact), abs=0.003)


def test_intervals_cover_only_if_they_resample_groups():
    rng = np.random.default_rng(0)
    truth, answers, shares, _ = draw(rng, 30_000, 1)
    true = dict.fromkeys(("accuracy", "balanced_accuracy", "macro_f1"), np.mean(truth == answers))
    true["auroc"] = metrics.roc_auc_score(truth, shares, multi_class="ovr")
    covered = []
    for _ in range(40):
        *rows, groups = draw(rng, 45, 12)
        both = (
            classification_scores(*rows, each, "abc")["interval"] for each in (groups, 0 * groups)
        )
        covered.append([[ends[k][0] <= true[k] <= ends[k][1] for k in true] for ends in both])
    grouped, ungrouped = np.mean(covered, axis=0)
    assert grouped.min() >= 0.9 and ungrouped.max() < 0.7


def test_a_perfect_score_has_room_below_and_one_group_or_class_has_none():
    truth, groups = np.arange(20) % 2, np.arange(20) // 4 + 1
    found = classification_scores(truth, truth, np.eye(2)[truth], groups, "ab")
    assert all(low < 0.6 and high == pytest.approx(1) for low, high in found["interval"].values())
    lone = classification_scores(0 * truth, truth, np.eye(2)[truth], 0 * groups + 1, "ab")
    assert lone["auroc"] is None and not any(lone["interval"].values())
    same = paired_difference(truth, (truth, None), (truth, None), 0 * groups, "ab")
    low, high = same["accuracy"]["interval"]
    assert low < -0.1 and high > 0.1


def test_folds_keep_linked_images_together_and_spread_classes():
    labels, groups = np.repeat([0, 1, 2], [60, 20, 10]), np.arange(90) // 2
    folds = deal_folds(labels, groups, 5)
    assert (folds[::2] == folds[1::2]).all()
    assert all(np.bincount(labels[folds == fold]).tolist() == [12, 4, 2] for fold in range(5))
