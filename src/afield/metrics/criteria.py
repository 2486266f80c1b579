"""Acceptance criteria, such as "recall:crack>=0.95", judged on their 95% intervals."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from afield.errors import AfieldError, unknown_name

PASS, FAIL, TOO_FEW = "pass", "fail", "too few images"

_OF_A_CLASS = ("recall", "sensitivity", "specificity", "false_positive_rate", "precision")
_OVERALL = ("accuracy", "balanced_accuracy", "macro_f1", "auroc", "error", "review")
_MULTI_LABEL = ("average_precision", "f1")  # Of one label, or the mean over them.
_SYNTAX = re.compile(r"([\w -]+?)\s*(?::(.+))?([<>]=|[<>≤≥])\s*(\d+\.?\d*|\.\d+)\s*(%?)", re.DOTALL)

Measured = tuple[float | None, Sequence[float] | None, int]


@dataclass(frozen=True)
class Criterion:
    """A lower or an upper limit on a metric, which may be that of one class."""

    metric: str
    label: str | None
    is_minimum: bool
    limit: float

    def __str__(self) -> str:
        name = self.metric if self.label is None else f"{self.metric}:{self.label}"
        return f"{name}{'>=' if self.is_minimum else '<='}{self.limit:g}"

    def judge(self, scores: Mapping[str, Any], domain: str) -> dict[str, Any]:
        """It passes if the whole interval meets the limit, and fails if none of it does.

        `scores` is an `Evaluation` as JSON. It lacks `domain` if no image of that may be used.
        """
        value, interval, images = self._measure(scores, domain)
        met = [x >= self.limit if self.is_minimum else x <= self.limit for x in interval or ()]
        verdict = TOO_FEW if len(set(met)) != 1 else PASS if met[0] else FAIL
        figures = {"value": value, "interval": interval, "images": images}
        return {"criterion": str(self), "domain": domain, **figures, "verdict": verdict}

    def _measure(self, scores: Mapping[str, Any], domain: str) -> Measured:
        """The value, its interval, and the number of images that it is a fraction of."""
        images, metric = scores["images"].get(domain, 0), self.metric
        if not images:
            return None, None, 0
        if self.label is not None:
            return self._measure_class(scores, domain, self.label)
        if metric in ("error", "review") and (review := scores["review"][domain]):
            key = "error" if metric == "error" else "share"
            among = round(images * (1 - review["share"])) if metric == "error" else images
            return review[key], review["interval"][key], among
        if metric == "review":  # A model without a review rule never asks for one.
            return 0.0, (0.0, 0.0), images
        key = {"error": "accuracy", "f1": "macro_f1"}.get(metric, metric)
        found = scores[key][domain], scores["interval"][domain][key], images
        return _complement(*found) if metric == "error" else found

    def _measure_class(self, scores: Mapping[str, Any], domain: str, label: str) -> Measured:
        if (row := scores["by_class"][domain].get(label)) is None:
            return None, None, 0
        aliases = {"recall": "sensitivity", "false_positive_rate": "specificity"}
        key = aliases.get(self.metric, self.metric)
        among = {
            "sensitivity": row["images"],
            "specificity": row.get("negatives", scores["images"][domain] - row["images"]),
            "precision": row.get("predicted")
            or sum(each.get(label, 0) for each in scores["confusion"][domain].values()),
        }
        found = row[key], row["interval"][key], among.get(key, row["images"])
        return _complement(*found) if self.metric == "false_positive_rate" else found


def parse_criteria(
    texts: str | Iterable[str] | None, classes: Sequence[str], multi_label: bool = False
) -> list[Criterion]:
    """Read METRIC[:CLASS]>=LIMIT or <=LIMIT. Without a class, "recall" applies to each class."""
    texts = [texts] if isinstance(texts, str) else texts or ()
    known = _OF_A_CLASS + _OVERALL + _MULTI_LABEL * multi_label
    return list(dict.fromkeys(x for text in texts for x in _parse(str(text), classes, known)))


def overall_verdict(judged: Iterable[Mapping[str, Any]]) -> str | None:
    verdicts = {each["verdict"] for each in judged}
    return next((each for each in (FAIL, TOO_FEW, PASS) if each in verdicts), None)


def _parse(text: str, classes: Sequence[str], known: Sequence[str]) -> list[Criterion]:
    if len(text) > 1000 or not (match := _SYNTAX.fullmatch(text.strip())):
        raise AfieldError(
            f"Cannot read --require '{text:.100}'. Write it like \"recall:crack>=0.95\" or "
            '"accuracy>=0.9", in quotes, because a shell takes a bare > for a redirection.'
        )
    metric, label = re.sub("[ -]", "_", match[1].lower()), match[2]
    limit = round(float(match[4]) / (100 if match[5] else 1), 12)
    if metric not in known:
        raise unknown_name("metric", match[1], known)
    if limit > 1:
        raise AfieldError(f"The limit in --require '{text}' must be from 0 to 1, or end in %.")
    if label is not None and metric in _OVERALL:
        raise AfieldError(f"In --require '{text}', {metric} covers all classes. Remove the class.")
    if label is not None and label not in classes and (label := label.strip()) not in classes:
        raise unknown_name("class", label, classes)
    labels: Sequence[str | None] = classes if label is None and metric in _OF_A_CLASS else [label]
    return [Criterion(metric, each, match[3][0] in ">≥", limit) for each in labels]


def _complement(value: float | None, interval: Sequence[float] | None, images: int) -> Measured:
    ends = None if interval is None else (1 - interval[1], 1 - interval[0])
    return None if value is None else 1 - value, ends, images
