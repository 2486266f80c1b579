import numpy as np
import pytest

from afield.metrics.risk import confidence_threshold, labels_needed, recall_threshold


def test_the_classical_sample_sizes():
    assert [labels_needed(rate, 0.95) for rate in (0.1, 0.05, 0.01)] == [29, 59, 299]
    assert recall_threshold(np.linspace(0.1, 1, 58), 0.95, 0.95) is None
    assert recall_threshold(np.linspace(0.1, 1, 59), 0.95, 0.95) == pytest.approx(0.1, rel=0.01)
    for count, expected in ((58, None), (59, pytest.approx(0.4995))):
        sure = np.linspace(0.5, 1, count)
        assert confidence_threshold(sure, sure < 0, 0.05, 0.95) == expected


@pytest.mark.parametrize("count", [30, 200])
def test_the_recall_holds_as_often_as_promised_and_no_more(count):
    rng = np.random.default_rng(0)  # With uniform scores, a threshold t has the recall 1 - t.
    missed = [recall_threshold(rng.random(count), 0.9, 0.9) > 0.1 for _ in range(2000)]
    assert 0.03 < np.mean(missed) <= 0.1


def test_the_error_holds_as_often_as_promised():
    """An answer of confidence c is wrong with probability (1 - c) / 2, so (1 - t) / 4 above t."""
    rng, found = np.random.default_rng(0), []
    for _ in range(500):
        sure = rng.random(600)
        found.append(confidence_threshold(sure, rng.random(600) < (1 - sure) / 2, 0.1, 0.9) or 1)
    assert np.mean((1 - np.array(found)) / 4 > 0.1) <= 0.1 and np.median(found) < 0.85


def test_one_confident_mistake_does_not_end_the_search_and_ties_are_not_cut():
    sure = np.linspace(1, 0.5, 500)
    assert confidence_threshold(sure, np.arange(500) == 0, 0.05, 0.95) == pytest.approx(0.4995)
    assert confidence_threshold(np.ones(500), np.arange(500) >= 400, 0.05, 0.95) is None


@pytest.mark.parametrize("least", [0.5, 0.999])
def test_rounding_moves_no_labelled_image_across_the_confidence_threshold(least):
    sure, wrong = np.linspace(1, least, 100), np.arange(100) >= 60
    threshold = confidence_threshold(sure, wrong, 0.1, 0.95)
    kept = [np.count_nonzero(sure + error >= threshold) for error in (-1e-6, 0, 1e-6)]
    assert kept == [61] * 3  # One mistake in 61 passes at 0.025, a start's risk; two in 62 do not.
