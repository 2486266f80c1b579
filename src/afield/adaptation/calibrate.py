"""`afield.calibrate`: a copy of a model with a decision rule, chosen on labelled images."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from afield.adaptation.derived import DerivedRun
from afield.adaptation.fractions import Fractions, parse_fractions
from afield.adaptation.inputs import TO_FIT, Labels, group_names, groups_of
from afield.adaptation.rules import SKIPPED, Targets, marks_of, threshold_table
from afield.adaptation.unknown import with_rule
from afield.config.options import Assignments
from afield.data.open import DataSource
from afield.data.problems import counted
from afield.data.similarity.seen import Role
from afield.errors import AfieldError, listing
from afield.files import PathLike
from afield.inference.features import FeatureTable
from afield.inference.metadata import ModelMetadata
from afield.inference.open import open_model
from afield.inference.overlap import find_overlap
from afield.inference.predictor import Predictor
from afield.runs.result import Run

log = logging.getLogger(__name__)

_FITTED: tuple[Role, ...] = ("training", "validation", "adapting", "distilling")
_HOW_TO_DRAW = "`afield assess --random --count N` draws images to label."


def calibrate(
    run: PathLike | Predictor,
    data: DataSource,
    out: PathLike,
    *,
    recall: Fractions | None = None,
    false_alarms: Fractions | None = None,
    max_error: float | None = None,
    unknown: float | None = None,
    threshold: Fractions | None = None,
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
        run: A run, or an ONNX file. Calibrate an int8 file itself, since its probabilities differ.
        data: Labelled images, drawn at random from those that the model will meet.
        recall: The minimum fraction of a class that is found, as {"malignant": 0.95}.
        false_alarms: The maximum fraction of the other classes' images that are given a class.
        max_error: The maximum error rate of the predictions that are not marked for review.
        unknown: Mark images of no class as `unknown`, and at most this fraction of the others.
            It needs no examples of them.
        threshold: The probability from which a class is predicted. It guarantees nothing.
        confidence: The probability, over the draw of `data`, that all the guarantees hold.
        options: Those of `afield.load`.
    """
    model = open_model(run, set, **options)
    targets = Targets(
        parse_fractions(recall or {}, model.classes, "--recall"),
        max_error,
        parse_fractions(false_alarms or {}, model.classes, "--false-alarms"),
        parse_fractions(threshold or {}, model.classes, "--threshold"),
        confidence,
        unknown,
    )
    derived = DerivedRun(model, out, [data], overwrite, None if domain else data)
    given = Labels.read(model, data, set, progress, domain)
    if targets.guarantees and (count := int((given.purposes == TO_FIT).sum())):
        raise AfieldError(
            f"{count:,} of these images were drawn for `adapt`, which prefers some images to "
            f"others, so no guarantee can rest on them. {_HOW_TO_DRAW}"
        )
    tables, labels, warnings = _held_out(model, given)
    logits = np.concatenate([each.logits for each in tables])
    features = np.concatenate([each.features for each in tables])
    groups = groups_of(tables, labels)
    known = (labels >= 0).any(axis=1) if labels.ndim == 2 else labels != SKIPPED
    probabilities = model.target.probabilities(logits)
    try:
        ruled = with_rule(model, features, probabilities, labels, groups, targets)
    except AfieldError as error:
        raise AfieldError(" ".join([*warnings, str(error), _HOW_TO_DRAW])) from error
    rule = ruled.rule
    assert rule is not None
    if unknown and not (ruled.site_classes or ruled.is_detector):
        warnings.append(
            "The model has no labelled images of this site to compare with, so it may find only "
            "wholly foreign images. To find a new class too, run `afield adapt --labels` first."
        )
    for warning in warnings:
        log.warning("%s", warning)

    def alternatives(name: str) -> list[dict[str, Any]]:
        marks = marks_of(labels, label := model.classes.index(name))
        used = marks >= 0
        rows = threshold_table(probabilities[used, label], marks[used] == 1, groups[used])
        return [{k: x if k == "threshold" else asdict(x) for k, x in row.items()} for row in rows]

    scored = features[known], logits[known], labels[known]
    about = {
        **rule.about,
        "images": int(known.sum()),
        "thresholds": rule.thresholds,
        "min_confidence": rule.min_confidence,
        "max_novelty": rule.max_novelty,
        "before": _costs(replace(ruled, rule=None), *scored),
        "after": _costs(ruled, *scored),
        "alternatives": {name: alternatives(name) for name in rule.thresholds},
        "warnings": [*given.table.warnings, *warnings],
    }
    seen = model.metadata.seen.without("calibration")
    for table in tables:
        seen = seen.add("calibration", table.fingerprints, group_names(table))
    calibrated = model.derive(rule=rule, site_classes=ruled.site_classes, seen=seen)
    return derived.write(calibrated, "calibrated", about)


def _held_out(model: Predictor, given: Labels) -> tuple[list[FeatureTable], np.ndarray, list[str]]:
    """The images that the model's weights owe nothing to, their labels, and what was noticed."""
    table = given.table
    overlaps = [find_overlap(model.metadata, each, at_its_site=True) for each in given.tables]
    free = [~each.mask(_FITTED) for each in overlaps]
    warnings = overlaps[0].describe(_FITTED)
    if not free[0].any():
        raise AfieldError(f"{' '.join(warnings)} Calibration needs held-out images. {_HOW_TO_DRAW}")
    warnings = [f"{sentence} They are left out." for sentence in warnings]
    sources = [name for name in table.by_domain() if name in model.sources]
    if sources and "training" not in overlaps[0].images:
        raise AfieldError(
            f"The model was trained on a domain named {listing(sources)}, and is too old to know "
            "on which images. Calibration needs held-out images: choose others with --domain."
        )
    assert table.labels is not None
    tables = [each.take(rows) for each, rows in zip(given.tables, free, strict=True)]
    if model.target.multi_label:
        blank = np.where(given.no_class[:, None], 0, -np.ones(len(model.classes), int))
        labels = np.vstack([table.labels, blank])[np.concatenate(free)]
        if count := int((labels < 0).any(axis=1).sum()):
            warnings.append(
                f"{counted(count, 'image')} had a label that is not known. Such images are often "
                "the hard ones, so each counts against that label's guarantee."
            )
        return tables, labels, warnings
    labels = np.append(table.labels, np.where(given.no_class, -1, SKIPPED))[np.concatenate(free)]
    if count := int((labels == -1).sum()):
        names = f" ({listing(table.unknown_classes)})" * bool(table.unknown_classes)
        warnings.append(
            f"{counted(count, 'image')} of no class of the model's{names} counted as mistakes."
        )
    if count := int((labels == SKIPPED).sum()):
        warnings.append(
            f"{counted(count, 'image')} had a blank label. Skipped images are often the hard ones, "
            "so each counts against the guarantee, as whichever class is worst for it."
        )
    return tables, labels, warnings


def _costs(
    metadata: ModelMetadata, features: np.ndarray, logits: np.ndarray, labels: np.ndarray
) -> dict[str, Any]:
    target, known = metadata.target, metadata.known(labels)
    (predicted, review), unknown = target.decide(logits), metadata.unknown(features)
    unknown = np.zeros(len(logits), bool) if unknown is None else unknown
    review, known = review | unknown, np.asarray(known.reshape(len(logits), -1).any(axis=1))

    if (present := target.present(logits)) is None:
        present = predicted[:, None] == np.arange(len(target.classes))

    def rate(hits: np.ndarray) -> float | None:
        return float(hits.mean()) if len(hits) else None

    def figures(marks: np.ndarray, called: np.ndarray) -> dict[str, Any]:
        return {
            "images": int((marks == 1).sum()),
            "sensitivity": rate(called[marks == 1]),
            "specificity": rate(~called[marks == 0]),
            "precision": rate(marks[called & (marks >= 0)]),
        }

    return {
        "review": rate(review),
        "known_marked": rate(unknown[known]),
        "others_marked": rate(unknown[~known]),
        "error": rate(~target.correct(logits, labels)[~review]),
        "balanced_accuracy": target.balanced_accuracy(logits, labels),
        "by_class": {
            name: figures(marks_of(labels, label), present[:, label])
            for label, name in enumerate(target.classes)
        },
    }
