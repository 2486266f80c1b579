"""A corner of benchmarks/interval_coverage.py's grid."""

import numpy as np
import pytest
from scipy import stats

from afield.metrics.classification import overall_estimates, paired_difference
from afield.metrics.estimates import difference_interval, mean_score_interval, proportion_interval


def coverage_and_width(intervals, true):
    low, high = np.array(intervals).T
    return np.mean((low <= true) & (true <= high)), np.mean(high - low)


@pytest.mark.parametrize("images", [10, 20, 200])
def test_a_proportion_is_covered_whatever_it_is(images):
    counts, true = np.arange(images + 1), np.linspace(0.001, 0.999, 999)[:, None]
    every, alone = np.ones(images, bool), np.zeros(images, int)
    low, high = np.array([proportion_interval(counts[:-1] < k, every, alone) for k in counts]).T
    chances = stats.binom.pmf(counts, images, true)
    assert (chances * ((low <= true) & (true <= high))).sum(axis=1).min() >= 0.93
    exact = [stats.binomtest(k, images).proportion_ci() for k in counts.tolist()]
    assert np.mean(high - low) < np.diff(exact).mean()


def test_auroc_is_covered_with_ten_positives():
    rng, truth = np.random.default_rng(0), (np.arange(210) < 10).astype(int)
    shift, intervals = np.sqrt(2) * stats.norm.ppf(0.95), []
    for scores in rng.normal(size=(300, 210)) + shift * truth:
        found = overall_estimates(truth, truth, np.c_[-scores, scores], np.arange(210))
        intervals.append(found["auroc"].interval())
    coverage, width = coverage_and_width(intervals, 0.95)
    assert coverage >= 0.93 and width < 0.32


def test_ten_groups_or_domains_are_covered_though_a_few_fail():
    rng, groups = np.random.default_rng(0), np.arange(200) // 20
    scores = rng.beta(1.8, 0.2, (500, 10))
    hits, every = rng.random((500, 200)) < scores[:, groups], groups >= 0
    by_group = [proportion_interval(each, every, groups + 1) for each in hits]
    for intervals in by_group, list(map(mean_score_interval, scores)):
        coverage, width = coverage_and_width(intervals, 0.9)
        assert coverage >= 0.93 and width < 0.36


def test_a_paired_difference_is_covered_and_narrower_than_an_unpaired_one():
    rng, truth, intervals = np.random.default_rng(0), np.arange(100) % 2, []
    for hardness in rng.random((300, 100)):
        models = (np.where(hardness < skill, truth, 1 - truth) for skill in (0.7, 0.75))
        found = (overall_estimates(truth, each, None, np.arange(100)) for each in models)
        intervals.append(difference_interval(*(each["balanced_accuracy"] for each in found)))
    coverage, width = coverage_and_width(intervals, 0.05)
    assert coverage >= 0.93 and width < 0.13  # Unpaired, it would be 0.25.


def test_the_difference_is_the_second_less_the_first():
    truth = np.arange(200) % 2
    found = paired_difference(truth, (0 * truth, None), (truth, None), 0 * truth, "ab")
    assert found["accuracy"]["difference"] == 0.5 and found["auroc"] is None
    low, high = found["by_class"]["b"]["sensitivity"]["interval"]
    assert 0.9 < low < high == 1
