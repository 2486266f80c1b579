import json

import numpy as np

from afield.metrics.decision import DecisionRule

ROWS = np.array([[0.7, 0.2, 0.1], [0.5, 0.1, 0.4], [0.3, 0.3, 0.4], [0.05, 0.05, 0.9]])


def decide(**rule):
    rule = DecisionRule.from_json(json.loads(json.dumps(DecisionRule(**rule).to_json())))
    labels, review = rule.apply(ROWS, "abc")
    return "".join("abc"[i].upper() if r else "abc"[i] for i, r in zip(labels, review, strict=True))


def test_rules_by_hand():
    """A capital is an answer that is marked for review."""
    assert decide() == "aacc"
    assert decide(thresholds={"b": 0.2}) == "babc"
    assert decide(thresholds={"a": 0.6}) == "accc"
    assert decide(min_confidence=0.6) == "aACc"
    assert decide(thresholds={"a": 0.25, "b": 0.15}) == "AaAc"
    assert decide(thresholds={"a": 0.6, "b": 0.6, "c": 0.6}) == "aACc"
