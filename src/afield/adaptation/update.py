"""One update of a site's head: the fit, what it gains on the current model, and what to do next."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from afield.adaptation.estimates import Estimate, balanced_accuracy, paired_gain
from afield.adaptation.rare_classes import midway_offsets
from afield.adaptation.refit import refit_labelled
from afield.adaptation.sampling import sampling_weights
from afield.adaptation.source import Source
from afield.heads import Head
from afield.metrics.calibration import fit_temperature
from afield.metrics.folds import deal_folds
from afield.seeds import stream
from afield.targets import MultiLabelTarget, Target

Advice = Literal["use", "keep", "label more"]

UNLABELLED_IMAGES = 400
_FOLDS = 10
_LABELS_TO_JUDGE, _LABELS_TO_REFUSE, _LABELS_FOR_TEMPERATURE = 10, 16, 20
_ASSOCIATION = 1.65  # Shuffled labels exceed this one time in twenty.
# Advice is given when the other choice is unlikely to be better by more than this.
_TOLERANCE = 0.05
# How far towards the end of a 95% interval "unlikely" reaches. Cross-validation understates a gain,
# so keeping the current model takes more evidence than using the new one.
_TO_USE, _TO_KEEP = 0.5, 0.9
_MOST_SKIPPED = 0.2


@dataclass(frozen=True, eq=False)
class Update:
    """A new head, and the site's balanced accuracy without and with it.

    Attributes:
        reason: Why the advice is what it is, as a sentence.
        measured: Whether the labels were drawn fairly and can tell. If not, the values describe
            the labelled images alone, and the intervals span everything.
        scored: The number of labels that the estimates rest on.
        harmful: Whether the labels, fairly drawn or not, speak against the new head.
    """

    head: Head
    before: Estimate
    after: Estimate
    gain: Estimate
    advice: Advice
    reason: str
    measured: bool
    scored: int
    harmful: bool

    @property
    def refused(self) -> bool:
        """Whether `adapt` keeps the current model."""
        return self.harmful or (self.advice == "keep" and self.gain.value < 0)

    def to_json(self) -> dict[str, Any]:
        return {
            name: asdict(value) if isinstance(value, Estimate) else value
            for name, value in vars(self).items()
            if name != "head"
        }


def update(
    source: Source,
    features: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    *,
    current: Head | np.ndarray,
    strata: np.ndarray,
    groups: np.ndarray,
    fair: np.ndarray | None = None,
    seen: np.ndarray | None = None,
    held_out: np.ndarray | None = None,
    skipped: int = 0,
    class_prior: np.ndarray | None = None,
    thresholds: Sequence[float] | None = None,
) -> Update:
    """Refit the head to all the labels, and compare it with `current` by cross-validation.

    Args:
        features: Of all the site's images, as are `strata` and `groups`.
        rows: The labelled images among them.
        current: The current model's head, or if its features differ, its logits for the `rows`.
        fair: Which labels were drawn by `sampling.draw`. By default all.
        seen: Which labels `current` was refitted on, starting from `source`. By default none.
        held_out: Which labels the features owe nothing to, if the backbone was tuned on the rest.
        skipped: How many drawn images were left without a label.
        thresholds: A multi-label model's. Each label's absence and presence then count as classes.
    """
    target = Target()
    if thresholds is not None:
        target = MultiLabelTarget((), source.temperature, None, thresholds)
    kinds = target.strata(labels)
    fair = np.ones(len(rows), bool) if fair is None else fair
    seen = np.zeros(len(rows), bool) if seen is None else seen
    held_out = np.ones(len(rows), bool) if held_out is None else held_out
    weights, classes = sampling_weights(strata, rows), len(source.head.bias)
    others = np.delete(np.arange(len(features)), rows)
    others = stream("unlabelled").permutation(others)[:UNLABELLED_IMAGES]
    labelled, unlabelled = (features[each].astype(np.float64) for each in (rows, others))

    def fit(kept: np.ndarray) -> Head:
        if not kept.any():
            return source.head
        known = labelled[kept], labels[kept]
        return refit_labelled(source, *known, unlabelled, weights[kept], class_prior)

    before = current(labelled) if isinstance(current, Head) else current.astype(np.float64)
    after = np.zeros_like(before)
    # With more folds than labels a class, the held-out classes alone would be short of a label.
    typical = np.median(np.unique(kinds, return_counts=True)[1])
    most = _FOLDS if len(rows) < 10 * _FOLDS else _FOLDS // 2
    folds = deal_folds(kinds, groups[rows], int(np.clip(typical, 2, most)))
    for fold in (folds == each for each in np.unique(folds)):
        after[fold] = fit(~fold)(labelled[fold])
        # The current head would be flattered by its own labels, so it is refitted without them.
        if (again := fold & seen).any():
            before[again] = after[again] if seen.all() else fit(seen & ~fold)(labelled[again])

    head = fit(folds >= 0)
    if not target.multi_label:
        offsets = midway_offsets(after[held_out], labels[held_out])
        head, after = head.shifted(offsets), after + offsets
        if seen.any():
            before[seen] += midway_offsets(before[seen], labels[seen])
    # A temperature would move a multi-label model's decisions away from those that are scored.
    if held_out.sum() >= _LABELS_FOR_TEMPERATURE and not target.multi_label:
        head = head.scaled(
            1 / fit_temperature(after[held_out] / source.temperature, labels[held_out])
        )
    is_fair = (fair & held_out).sum() >= min(held_out.sum(), _LABELS_TO_JUDGE)
    scored = np.flatnonzero(held_out & fair if is_fair else held_out)
    logits, truth, images = [before[scored], after[scored]], labels[scored], np.arange(len(scored))
    right, sides = [target.correct(each, truth) for each in logits], truth
    if target.multi_label:
        images, columns = np.nonzero(known := truth >= 0)
        right = [np.asarray(target.present(each) == truth)[known] for each in logits]
        sides, classes = 2 * columns + truth[known], 2 * classes
    design = sampling_weights(strata, rows[scored])[images] if is_fair else None
    sample = sides, classes, design, groups[rows[scored]][images]
    scores = [
        *(balanced_accuracy(each, *sample) for each in right),
        paired_gain(right[0], right[1], *sample),
    ]

    testable = _testable(sides, sample[-1])
    doubt, harm = _why_unmeasured(testable, len(scored), is_fair, skipped), ""
    # With one label a class, a head that is tested without it says little of the head that has it.
    if testable >= max(2, len(np.unique(kinds)) / 2):
        harm = _harm(scores, logits, truth)
    advice: Advice
    advice, reason = ("label more", doubt) if doubt else _advise(scores[2])
    if harm:
        advice, reason = "keep" if advice == "keep" else "label more", f"{harm} {doubt}".strip()
    if doubt:
        scores = [Estimate(x.value, low, 1.0) for x, low in zip(scores, (0, 0, -1), strict=True)]
    old, new, gain = scores
    return Update(head, old, new, gain, advice, reason, not doubt, len(scored), bool(harm))


def _testable(labels: np.ndarray, groups: np.ndarray) -> int:
    """The number of classes with labels in two groups, so that one can test the other."""
    return int(
        (np.bincount(np.unique(np.c_[labels, groups.astype(np.int64)], axis=0)[:, 0]) > 1).sum()
    )


def _why_unmeasured(testable: int, scored: int, is_fair: bool, skipped: int) -> str:
    start = "Cannot tell what the site gains:"
    if testable < 2:
        return f"{start} fewer than two classes have two independent labelled images."
    if not is_fair:
        return f"{start} these labels are not known to be a random draw from it."
    if skipped > _MOST_SKIPPED * (scored + skipped):
        return f"{start} {skipped:,} of the {scored + skipped:,} drawn images have no label."
    return ""


def _harm(scores: list[Estimate], logits: list[np.ndarray], labels: np.ndarray) -> str:
    """What the labels say against the new head, if anything.

    A dozen labels cross-validate so noisily that most of what they would refuse is a real gain.
    """
    (before, after, gain), are_many = scores, len(labels) >= _LABELS_TO_REFUSE
    if are_many and max(_association(each, labels) for each in logits) < _ASSOCIATION:
        return (
            "Neither model does clearly better than guessing on the labelled images, before "
            "adapting or after. Either the labels are wrong, or the task needs many more."
        )
    if _towards(gain, gain.high, _TO_USE) < 0 or (are_many and gain.value < -_TOLERANCE):
        return (
            f"The adapted model is worse than the current one on the labelled images: "
            f"{after.value:.0%} against {before.value:.0%}, cross-validated."
        )
    return ""


def _association(logits: np.ndarray, labels: np.ndarray) -> float:
    """The sum of the labels' own logits, in standard deviations of that for shuffled labels.

    Unlike accuracy, it also sees that a model which predicts one class for all still ranks well.
    """
    own = labels == 1 if labels.ndim == 2 else np.eye(logits.shape[1])[labels]
    logits, own = logits - logits.mean(axis=0), own - own.mean(axis=0)
    variance = np.sum((logits.T @ logits) * (own.T @ own)) / (len(labels) - 1)
    return float(np.sum(logits * own) / np.sqrt(max(variance, 1e-30)))


def _towards(estimate: Estimate, end: float, fraction: float) -> float:
    return estimate.value + fraction * (end - estimate.value)


def _advise(gain: Estimate) -> tuple[Advice, str]:
    if gain.value > 0 and _towards(gain, gain.low, _TO_USE) > -_TOLERANCE:
        if gain.low > 0:
            return "use", "The adapted model is better."
        return "use", "The adapted model is probably better, and unlikely to be much worse."
    if gain.value <= 0 and _towards(gain, gain.high, _TO_KEEP) < _TOLERANCE:
        return "keep", "The adapted model gained nothing, and is unlikely to be much better."
    return "label more", "The labels are too few to tell which model is better."
