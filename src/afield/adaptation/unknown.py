"""A decision rule for a model, with the novelty that marking the unknown needs."""

from dataclasses import replace

import numpy as np

from afield.adaptation.rules import Targets, choose_rule, spare_rows
from afield.errors import AfieldError
from afield.inference.metadata import ANOMALY, ModelMetadata
from afield.inference.predictor import Predictor
from afield.inference.site_classes import SiteClasses

_LEAST_LABELS = 3  # Of each class, to say where it lies at the site.


def with_rule(
    model: Predictor,
    features: np.ndarray,
    probabilities: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    targets: Targets,
) -> ModelMetadata:
    """The model's metadata with the rule of `choose_rule`.

    If the model was not adapted with labels, those that the bound on `unknown` can spare place the
    classes at the site. They then count for no bound that depends on novelty.
    """
    metadata, novelty = model.metadata, None
    if metadata.site_classes and metadata.site_classes.of_rule:  # Perhaps of these very images.
        metadata = replace(metadata, site_classes=None)
    if targets.unknown:
        model.require_one_label("--unknown")
        spare = np.zeros(len(labels), bool)
        if metadata.site_classes is None and not metadata.is_detector:
            rows = spare_rows(labels, groups, targets)
            own = rows & (labels >= 0)
            counts = np.bincount(labels[own], minlength=len(model.classes))
            if own.any() and counts[np.unique(labels[labels >= 0])].min() >= _LEAST_LABELS:
                source = metadata.source_reference or metadata.reference
                directions = source.directions if source else None
                if site := SiteClasses.fit(features[own], labels[own], own.sum(), directions):
                    metadata = replace(metadata, site_classes=replace(site, of_rule=True))
                    spare = rows
        if (novelty := metadata.novelty(features)) is None:
            raise AfieldError(
                "--unknown compares images with those that the model has learnt from, and this "
                "model has no record of any. Run `afield adapt --labels` on it first."
            )
        novelty = np.where(spare, np.nan, novelty)
    known = metadata.known(labels)
    rule = choose_rule(probabilities, labels, groups, model.classes, targets, novelty, known)
    reads_novelty = metadata.is_detector and not metadata.adapted
    if reads_novelty and rule.max_novelty and not (rule.thresholds or targets.max_error):
        # Its label must change where `unknown` does, just above the limit.
        assert model.head is not None
        logits = model.head(np.r_[np.zeros(model.num_features - 1), rule.max_novelty + 1e-5])
        least = model.target.probabilities(logits)[model.classes.index(ANOMALY)]
        rule = replace(rule, thresholds={ANOMALY: float(least)})
    return replace(metadata, rule=rule)
