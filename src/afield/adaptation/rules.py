"""Choosing a decision rule from the probabilities of labelled images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from afield.adaptation.estimates import Estimate
from afield.data.problems import counted
from afield.errors import AfieldError, unknown_name
from afield.metrics.decision import DecisionRule
from afield.metrics.estimates import proportion_interval
from afield.metrics.risk import (
    confidence_threshold,
    false_alarm_threshold,
    labels_needed,
    novelty_threshold,
    recall_threshold,
)
from afield.seeds import stream

SKIPPED = -2  # In place of a label. As everywhere, -1 is a class that the model lacks.
_TABLE_RECALLS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 1.0)


@dataclass(frozen=True)
class Targets:
    """What a decision rule must achieve. The mappings are by class name.

    Attributes:
        recall: The minimum fraction of a class that is found.
        max_error: The maximum error rate of the predictions that are not sent to review.
        false_alarms: The maximum fraction of the other classes' images that are given a class.
        thresholds: Thresholds to take as they are. They guarantee nothing.
        confidence: The probability, over the draw of the labels, that every guarantee holds.
        unknown: The maximum fraction of the known classes' images that are marked unknown.
    """

    recall: Mapping[str, float] = field(default_factory=dict)
    max_error: float | None = None
    false_alarms: Mapping[str, float] = field(default_factory=dict)
    thresholds: Mapping[str, float] = field(default_factory=dict)
    confidence: float = 0.95
    unknown: float | None = None

    def __post_init__(self) -> None:
        if not self.guarantees and not self.thresholds:
            raise AfieldError(
                "Give a target: --recall CLASS=0.95, --false-alarms CLASS=0.05, --max-error 0.05, "
                "--unknown 0.05 or --threshold CLASS=0.3."
            )
        for flag, values, example in (
            ("--recall", self.recall.values(), 0.95),
            ("--false-alarms", self.false_alarms.values(), 0.05),
            ("--threshold", self.thresholds.values(), 0.3),
            ("--max-error", [] if self.max_error is None else [self.max_error], 0.05),
            ("--unknown", [] if self.unknown is None else [self.unknown], 0.05),
            ("--confidence", [self.confidence], 0.95),
        ):
            for value in values:
                if not 1e-9 < value < 1 - 1e-9:
                    raise AfieldError(
                        f"{flag} must be above 0 and below 1, such as {example}, not {value:g}."
                    )
        if both := sorted({*self.recall, *self.false_alarms} & {*self.thresholds}):
            raise AfieldError(f"'{both[0]}' has both a --threshold and a target. Give it one.")

    @property
    def guarantees(self) -> int:
        rates = (self.max_error is not None) + (self.unknown is not None)
        return len(self.recall) + len(self.false_alarms) + rates


def choose_rule(
    probabilities: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    classes: Sequence[str],
    targets: Targets,
    novelty: np.ndarray | None = None,
    known: np.ndarray | None = None,
) -> DecisionRule:
    """The rule that meets the targets. Raises if the labels cannot show that any does.

    The images must have been drawn with equal probability. One image of each group counts, and
    one labelled `SKIPPED` counts as whichever class would be worst for the guarantee.
    `targets.unknown` needs each image's `novelty`, which is NaN if it was fitted on that image.
    Its bound is of the `known` images: by default, those of any of the classes.
    """
    for name in (*targets.recall, *targets.false_alarms, *targets.thresholds):
        if name not in classes:
            raise unknown_name("class", name, classes)
    if labels.ndim == 2 and targets.max_error:
        raise AfieldError(
            "--max-error needs a model that predicts one class for each image. Give this "
            "multi-label model a --recall or --false-alarms for each label that matters."
        )
    sample = _Sample(labels, groups, targets)
    thresholds = dict(targets.thresholds)
    floors: dict[str, float] = {}
    for goals, found, find, positive in (
        (targets.recall, thresholds, recall_threshold, True),
        (targets.false_alarms, floors, false_alarm_threshold, False),
    ):
        for name, rate in goals.items():
            label = list(classes).index(name)
            marks = marks_of(labels, label)
            rows = sample.independent(marks != (not positive), part=0)
            skipped, scores = marks[rows] < 0, probabilities[rows, label]
            goal = f"A {'recall' if positive else 'false alarm rate'} of {rate:g}"
            kind = f"{'of' if positive else 'other than'} '{name}'"
            sample.require(goal, 1 - rate if positive else rate, int((~skipped).sum()), kind)
            found[name] = find(scores[~skipped], rate, sample.confidence, scores[skipped]) or 0.0
    most, unknown = None, np.zeros(len(labels), bool)
    if targets.unknown and novelty is not None:
        skips, known = labels == SKIPPED, labels >= 0 if known is None else known
        rows = sample.independent((known | skips) & ~np.isnan(novelty), part=0)
        scores, blank = novelty[rows[known[rows]]], novelty[rows[skips[rows]]]
        goal = f"--unknown {targets.unknown:g}"
        sample.require(goal, targets.unknown, len(scores), "of the model's classes")
        most = novelty_threshold(scores, targets.unknown, sample.confidence, blank)
        unknown = novelty > (np.inf if most is None else most)
    rows = sample.independent(np.ones(len(labels), bool), part=sample.parts - 1)
    if error := targets.max_error:
        sample.require(f"An error of {error:g}", error, len(rows), "with labels")
    sample.raise_if_lacking()
    for name, floor in floors.items():
        if thresholds.setdefault(name, floor) < floor:
            raise AfieldError(
                f"No threshold can be shown to give '{name}' both that recall and so few false "
                f"alarms.{sample.note} Label more images, improve the model, or ask for less."
            )
    rule = DecisionRule(thresholds, about=sample.about, max_novelty=most)
    if not error:
        return rule
    predicted, undecided = rule.apply(probabilities[rows], classes)
    undecided |= unknown[rows]
    confidences = probabilities[rows, predicted][~undecided]
    wrong = (predicted != labels[rows])[~undecided]
    least = confidence_threshold(confidences, wrong, error, sample.confidence)
    if least is None:
        raise AfieldError(_why_unreachable(confidences, wrong, error, sample))
    return replace(rule, min_confidence=least)


def spare_rows(labels: np.ndarray, groups: np.ndarray, targets: Targets) -> np.ndarray:
    """Whole groups that the bound of `targets.unknown` can do without: up to half of its own."""
    assert targets.unknown is not None
    sample = _Sample(labels, groups, targets)
    # Groups with a skipped image stay, since it may be the one that counts.
    own = np.unique(sample.groups[sample.independent(labels >= 0, part=0)])
    own = np.setdiff1d(own, sample.groups[labels == SKIPPED])
    count = min(len(own) - labels_needed(targets.unknown, sample.confidence), len(own) // 2)
    return np.isin(sample.groups, stream("spare groups").permutation(own)[: max(count, 0)])


def marks_of(labels: np.ndarray, label: int) -> np.ndarray:
    """For each image, 1 if it has this label, 0 if it does not, and -1 if that is not known."""
    return (
        labels[:, label] if labels.ndim == 2 else np.where(labels == SKIPPED, -1, labels == label)
    )


def threshold_table(
    probabilities: np.ndarray, positive: np.ndarray, groups: np.ndarray | None = None
) -> list[dict[str, Any]]:
    """Some thresholds on one class's probability, each with its `recall` and `false_alarms`.

    The thresholds are read from these same images, so the intervals describe and guarantee nothing.
    """
    if positive.all() or not positive.any():
        return []
    reached = np.quantile(probabilities[positive], 1 - np.array(_TABLE_RECALLS), method="lower")

    numbers = (
        np.zeros(len(positive), int)
        if groups is None
        else np.unique(groups, return_inverse=True)[1] + 1
    )

    def rate(threshold: float, rows: np.ndarray) -> Estimate:
        hits = probabilities >= threshold
        return Estimate(
            float(hits[rows].mean()), *proportion_interval(hits, rows, numbers) or (0, 1)
        )

    # Rounded down, so that a threshold as printed gives the row's figures.
    units = 10.0 ** (np.floor(np.log10(np.clip(np.minimum(reached, 1 - reached), 1e-8, 1))) - 1)
    rounded = np.clip((np.floor(reached / units) * units).round(9), 1e-8, 1 - 1e-8)
    return [
        {"threshold": each, "recall": rate(each, positive), "false_alarms": rate(each, ~positive)}
        for each in sorted({0.5, *rounded.tolist()}, reverse=True)
    ]


class _Sample:
    """The labelled images, and what they lack.

    The targets share the risk. The error rate is measured under the other thresholds, so where
    both are to be chosen, each gets half of the groups.
    """

    def __init__(self, labels: np.ndarray, groups: np.ndarray, targets: Targets) -> None:
        self.groups = np.unique(groups, return_inverse=True)[1]
        skipped = (labels < 0).any(axis=1) if labels.ndim == 2 else labels == SKIPPED
        self.targets, count, skips = targets, len(np.unique(groups)), int(skipped.sum())
        self.unit = "images" if count == len(labels) else "groups"
        self.confidence = 1 - (1 - targets.confidence) / max(targets.guarantees, 1)
        self.parts = 2 if targets.max_error and targets.guarantees > 1 else 1
        rng = stream("calibrate")
        self.order, self.part = rng.permutation(len(labels)), rng.permutation(count) % self.parts
        self.lacking: list[str] = []
        self.about = asdict(targets) | {"unit": self.unit, "groups": count, "skipped": skips}
        self.about["given_thresholds"] = self.about.pop("thresholds")
        self.about |= {"multi_label": True} if labels.ndim == 2 else {}
        self.note = (
            f" The {counted(skips, 'image')} without a label counted as mistakes. Label them, or "
            "delete their rows if nobody looked at them."
        ) * bool(skips)

    def independent(self, among: np.ndarray, part: int) -> np.ndarray:
        """One row at random from each group of this part."""
        rows = self.order[(among & (self.part[self.groups] == part))[self.order]]
        return rows[np.unique(self.groups[rows], return_index=True)[1]]

    def require(self, goal: str, rate: float, have: int, kind: str) -> None:
        if (needed := labels_needed(rate, self.confidence)) > have:
            what = "independent images" if self.unit == "images" else "groups with images"
            self.lacking.append(
                f"{goal} needs at least {self.parts * needed:,} {what} {kind}: label "
                f"{'about ' * (self.parts > 1)}{self.parts * (needed - have):,} more."
            )

    def raise_if_lacking(self) -> None:
        if self.lacking:
            raise AfieldError(
                f"The labels are too few for a confidence of {self.targets.confidence:g}. "
                f"{' '.join(self.lacking)} Or ask for less."
            )


def _why_unreachable(
    confidences: np.ndarray, wrong: np.ndarray, error: float, sample: _Sample
) -> str:
    """Whether more labels would help, if the model went on as on these, and how many."""
    have = len(wrong)
    start = (
        f"No threshold can be shown to keep the error at {error:g} on {have:,} {sample.unit}."
        f"{sample.note}"
    )
    so_far = [0, *wrong[np.argsort(-confidences, kind="stable")].cumsum()]
    for factor in (1.25, 1.5, 2, 3, 5, 10, 20) if have else ():
        count = math.ceil(factor * have)
        expected = np.interp(np.arange(count + 1) / factor, range(have + 1), so_far)
        mistakes = np.diff(np.ceil(factor * expected)) > 0
        if confidence_threshold(-np.arange(count), mistakes, error, sample.confidence) is not None:
            more = f"{sample.parts * (count - have):,} more {sample.unit}"
            return f"{start} At this rate of mistakes, label about {more}. Or ask for less."
    return (
        f"{start} Even the most confident predictions are wrong too often, so more labels are "
        "unlikely to help. Improve the model with `afield adapt --labels`, or allow a higher "
        "--max-error."
    )
