"""`afield.calibrate`: a copy of a run's model with a decision rule, chosen on labelled images."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import softmax

from afield.adaptation.derived import DerivedRun
from afield.adaptation.fractions import Shares, parse_shares
from afield.config.options import Assignments
from afield.data.open import DataSource
from afield.data.problems import counted
from afield.errors import AfieldError, listing
from afield.evaluation.result import Evaluation
from afield.files import PathLike
from afield.inference.backends.torch import Classifier, load
from afield.inference.labelled import LabelledImages
from afield.metrics.decision import DecisionRule
from afield.metrics.folds import deal_folds, link
from afield.metrics.predictions import Predictions
from afield.metrics.risk import confidence_threshold, labels_needed, recall_threshold
from afield.runs.result import Run
from afield.seeds import stream

log = logging.getLogger(__name__)


def calibrate(
    run: PathLike,
    data: DataSource,
    out: PathLike,
    *,
    recall: Shares | None = None,
    max_error: float | None = None,
    confidence: float = 0.95,
    domain: str | Sequence[str] | None = None,
    set: Assignments = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Choose a decision rule and store it in a copy of the model. Too few labels are an error.

    The result's `summary["calibrated"]` has the rule and what it costs.

    Args:
        data: Labelled images, drawn at random from those that the model will meet.
        recall: The least share of a class that must be found, as {"malignant": 0.95}.
        max_error: The most that may be wrong of the answers that are not marked for review.
        confidence: The probability, over the draw of `data`, that all the promises hold.
        options: Those of `afield.load`.
    """
    if not recall and max_error is None:
        raise AfieldError(
            "Say what the rule must keep to: --recall CLASS=0.95 or --max-error 0.05."
        )
    _require_fraction("--confidence", confidence, "0.95")
    if max_error is not None:
        _require_fraction("--max-error", max_error, "0.05")
    derived, model = DerivedRun(run, out, overwrite), load(run, **options)
    recalls = parse_shares(recall or {}, model.classes, "--recall")
    for share in recalls.values():
        _require_fraction("--recall", share, "0.95")
    defaults = {"data.blank_label": "skip"}
    images = LabelledImages.open(
        model, data, domain=domain, set=set, defaults=defaults, progress=progress
    )
    images, notes = _unseen(images, model)
    seen = Predictions.join(images.predict(model, "Scoring").values())
    digests = images.digests(seen.indices)
    units = link(images.catalogue.groups[seen.indices], digests)
    if units.max() + 1 < len(units):
        notes.append(
            f"The {len(units):,} images are {units.max() + 1:,} independent ones, because of their "
            "groups or copies, and the bound counts only those."
        )
    for note in notes:
        log.warning("%s", note)
    rule = _choose(seen, units, model.classes, recalls, max_error, confidence)

    targets = {model.classes[label]: share for label, share in recalls.items()}
    promise = {"recall": targets, "max_error": max_error, "confidence": confidence}
    about = {
        "run": os.fspath(run),
        "images": len(units),
        **promise,
        "thresholds": rule.thresholds,
        "min_confidence": rule.min_confidence,
        "before": _costs(seen, images, model.classes, DecisionRule()),
        "after": _costs(seen, images, model.classes, rule),
        "warnings": notes,
    }
    rule = replace(rule, about=promise | {"labelled": np.unique(digests[digests > 0]).tolist()})
    return derived.write(model, replace(model.card, rule=rule), "calibrated", about)


def _require_fraction(flag: str, value: float, example: str) -> None:
    if not 1e-9 < value < 1 - 1e-9:
        raise AfieldError(f"{flag} must be above 0 and below 1, such as {example}, not {value:g}.")


def _unseen(images: LabelledImages, model: Classifier) -> tuple[LabelledImages, list[str]]:
    """Without the images that `adapt` had labels for, which would void the bound."""
    notes, used = [], images.among((model.card.adaptation or {}).get("labelled"))
    if len(used) == len(images.indices):
        raise AfieldError(
            "The model was adapted on all these labels, so they cannot vouch for it. Label other "
            "images: `afield assess --random --count 100` draws them."
        )
    if len(used):
        notes.append(f"The model was adapted on {len(used):,} of the images. They are left out.")
    if trained := [name for name in images.parts if name in model.sources]:
        notes.append(
            f"The model was trained on a domain named {listing(trained)}. The bound is void if it "
            "saw these very images; --domain chooses others."
        )
    if len(unknown := images.unknown()):
        notes.append(
            f"The model lacks {images.unknown_classes()}, so {len(unknown):,} image(s) count as "
            "wrong."
        )
    return images.without(used), notes


def _choose(
    seen: Predictions,
    units: np.ndarray,
    classes: Sequence[str],
    recalls: dict[int, float],
    max_error: float | None,
    confidence: float,
) -> DecisionRule:
    """The targets share the risk. The error is measured under the recall thresholds, so where both
    are asked for, each gets half of the images."""
    each = 1 - (1 - confidence) / (len(recalls) + (max_error is not None))
    parts = 2 if recalls and max_error is not None else 1
    halves = deal_folds(np.zeros(len(units), int), units, parts)
    order, shares = (
        stream("calibrate").permutation(len(units)),
        softmax(seen.logits.astype(float), 1),
    )

    def independent(among: np.ndarray) -> np.ndarray:
        rows = order[among[order]]
        return rows[np.unique(units[rows], return_index=True)[1]]

    def shortfall(goal: str, rows: np.ndarray, rate: float, kind: str) -> list[str]:
        if (needed := labels_needed(rate, each)) <= len(rows):
            return []
        more = parts * (needed - len(rows))
        return [
            f"{goal} needs at least {parts * needed:,} independent {kind}: label "
            f"{'about ' * (parts > 1)}{more:,} more."
        ]

    thresholds, lacking = {}, []
    for label, share in recalls.items():
        rows, name = independent((seen.labels == label) & (halves == 0)), classes[label]
        lacking += shortfall(f"A recall of {share:g}", rows, 1 - share, f"images of '{name}'")
        thresholds[name] = recall_threshold(shares[rows, label], share, each) or 0.0
    rows = independent(halves == parts - 1)
    if max_error is not None:
        lacking += shortfall(f"An error of {max_error:g}", rows, max_error, "labelled images")
    if lacking:
        raise AfieldError(
            f"The labels are too few for a confidence of {confidence:g}. {' '.join(lacking)} "
            "`afield assess --random --count N` draws images to label. Or ask for less."
        )
    rule = DecisionRule(thresholds)
    if max_error is None:
        return rule
    labels, undecided = rule.apply(shares[rows], classes)
    sure, wrong = shares[rows, labels][~undecided], (labels != seen.labels[rows])[~undecided]
    least = confidence_threshold(sure, wrong, max_error, each)
    if least is None:
        raise AfieldError(_why_unreachable(sure, wrong, max_error, each, parts))
    return replace(rule, min_confidence=least)


def _why_unreachable(
    sure: np.ndarray, wrong: np.ndarray, error: float, confidence: float, parts: int
) -> str:
    """Whether more labels would help, if the model went on as on these, and how many."""
    start = f"No threshold can be shown to keep the error at {error:g} on {len(sure):,} images."
    ranked = wrong[np.argsort(-sure, kind="stable")]
    for factor in (1.25, 1.5, 2, 3, 5, 10, 20) if len(sure) else ():
        count = math.ceil(factor * len(sure))
        expected = np.interp(
            np.arange(count + 1) / factor, range(len(sure) + 1), [0, *ranked.cumsum()]
        )
        mistakes = np.diff(np.ceil(expected)) > 0
        if confidence_threshold(-np.arange(count), mistakes, error, confidence) is not None:
            more = counted(parts * (count - len(sure)), "more image")
            return f"{start} At this rate of mistakes, label about {more}. Or ask for less."
    return (
        f"{start} Even the surest answers are wrong too often, so more labels are unlikely to "
        "help. Improve the model with `afield adapt --labels`, or allow a higher --max-error."
    )


def _costs(
    seen: Predictions, images: LabelledImages, classes: Sequence[str], rule: DecisionRule
) -> dict[str, Any]:
    scores = Evaluation.of({"": seen}, images.catalogue, classes, rule)
    review = scores.review[""] or {"share": 0.0, "error": 1 - scores.accuracy[""]}
    return {
        "review": review["share"],
        "error": review["error"],
        "balanced_accuracy": scores.balanced_accuracy[""],
        "by_class": scores.by_class[""],
    }
