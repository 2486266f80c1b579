import numpy as np
import pytest

from afield.errors import AfieldError
from afield.metrics.classification import classification_scores
from afield.metrics.criteria import overall_verdict, parse_criteria

CLASSES = ["crack", "intact", "a:b>=c"]


def judged(text, found, missed, false_alarms=0, intact=200):
    truth = np.repeat([0, 0, 1, 1], [found, missed, false_alarms, intact - false_alarms])
    labels = np.repeat([0, 1, 0, 1], [found, missed, false_alarms, intact - false_alarms])
    row = classification_scores(truth, labels, np.eye(3)[labels], 0 * truth, CLASSES)
    row |= {"images": len(truth), "accuracy": np.mean(truth == labels), "review": None}
    scores = {key: {"site": value} for key, value in row.items()}
    return [each.judge(scores, "site") for each in parse_criteria(text, CLASSES)]


@pytest.mark.parametrize(
    ("text", "counts", "verdict"),
    [
        ("recall:crack>=0.95", (100, 0), "pass"),
        ("recall:crack>=0.95", (20, 0), "too few images"),  # 20 of 20 allow a recall of 84%.
        ("recall:crack>=0.95", (93, 7), "too few images"),
        (" Recall: crack >= 95% ", (80, 20), "fail"),
        ("recall:crack>=0.95", (0, 0), "too few images"),
        ("recall>=0.9", (100, 0), "too few images"),  # The third class has no image.
        ("recall:a:b>=c>=0.9", (100, 0), "too few images"),
        ("false-positive-rate:crack<=0.1", (100, 0, 2), "pass"),
        ("false_positive_rate:crack<=0.1", (100, 0, 50), "fail"),
        ("error<=0.05", (100, 0, 1), "pass"),
        (["accuracy>=0.5", "precision:crack>=0.9", "recall:crack>=1"], (100, 0, 50), "fail"),
    ],
)
def test_a_criterion_is_judged_on_its_interval(text, counts, verdict):
    assert overall_verdict(judged(text, *counts)) == verdict


def test_each_rate_counts_its_own_images():
    rows = judged([f"{x}:crack>=0.5" for x in ("recall", "specificity", "precision")], 30, 10, 20)
    assert [(row["value"], row["images"]) for row in rows] == [(0.75, 40), (0.9, 200), (0.6, 50)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("recall:crack", "in quotes"),
        ("recall:crack=0.9", "in quotes"),
        ("recal:crack>=0.9", "Did you mean 'recall'"),
        ("recall:cracks>=0.9", "Did you mean 'crack'"),
        ("recall:crack>=95", "from 0 to 1"),
        ("accuracy:crack>=0.9", "Remove the class"),
    ],
)
def test_a_criterion_that_cannot_be_read_says_why(text, cause):
    with pytest.raises(AfieldError, match=cause):
        parse_criteria(text, CLASSES)
