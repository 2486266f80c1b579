"""`afield.adapt`: a copy of a run's model, adjusted to a new site."""

import logging
import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from afield.adaptation.adapt_labelled import UNLABELLED_IMAGES, Adapted, fit_labelled, set_head
from afield.adaptation.class_prior import MOST_IMAGES
from afield.adaptation.derived import DerivedRun
from afield.adaptation.fractions import Shares, parse_shares
from afield.adaptation.head import FEW_IMAGES, Source
from afield.adaptation.images import SiteSample, reference_of
from afield.adaptation.ridge import Head
from afield.config.options import Assignments
from afield.data.open import DataSource
from afield.errors import AfieldError
from afield.files import PathLike
from afield.inference.backends.torch import Classifier, load
from afield.inference.labelled import LabelledImages
from afield.inference.metadata import ModelMetadata
from afield.inference.novelty import FeatureStatistics
from afield.methods.contract import Method
from afield.runs.result import Run

log = logging.getLogger(__name__)


def adapt(
    run: PathLike,
    images: Any,
    out: PathLike,
    *,
    labels: DataSource | None = None,
    mix: Shares | None = None,
    tune: bool | None = None,
    set: Assignments = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Refit a model to a new site. `out` is a run like any other, and `run` stays as it is.

    It needs the model file alone. What it did is in the result's `summary["adapted"]`.

    Args:
        images: What `predict` takes. No label or folder name is read from them.
        labels: Labelled images of the site: the CSV of `assess`'s page, or any other DATA.
        mix: The site's share of each class, as {"cat": 0.9} or "even". Others share the rest.
        tune: Whether to try tuning the backbone too, which is kept if it cross-validates better.
            By default it is tried from 100 labels on, unless the head already gets 90%.
        set: `data.*` settings for reading `labels`, and `images` if that is a manifest.
        overwrite: Replace the run in `out`.
        options: Those of `afield.load`.
    """
    if labels is None and tune:
        raise AfieldError("--tune needs labelled images. Give them with --labels.")
    derived, model = DerivedRun(run, out, overwrite), load(run, **options)
    require_adaptable(type(model.module))
    source = source_of(model)
    expected = _expected_mix(mix, model.classes) if mix else None
    if labels is None:
        site = SiteSample.read(model, images, MOST_IMAGES, set, progress)
        found = source.adapt(site.features, expected)
        about: dict[str, Any] = {"class_mix_basis": found.basis, "warnings": found.warnings}
        fit = Adapted(model, found.head, site.features, found.class_mix, about)
    else:
        defaults = {"data.blank_label": "skip"}
        labelled = LabelledImages.open(model, labels, set=set, defaults=defaults, progress=progress)
        site = SiteSample.read(model, images, UNLABELLED_IMAGES, set, progress)
        fit = fit_labelled(model, source, labelled, site, expected, tune)

    changed = fit.head(fit.features).argmax(axis=1) != site.logits.argmax(axis=1)
    about = {
        "run": os.fspath(run),
        "images": len(changed),
        "changed": float(changed.mean()),
        "class_mix": dict(zip(model.classes, fit.class_mix.tolist(), strict=True)),
        **fit.about,
    }
    if model.rule:
        dropped = "The decision rule was the old model's, and is dropped: `afield calibrate` again."
        about["warnings"] = [*fit.about["warnings"], dropped]
    for warning in about["warnings"]:
        log.warning("%s", warning)
    set_head(fit.model.module, fit.head)
    return derived.write(fit.model, _metadata(source, fit), "adapted", about)


def _metadata(source: Source, fit: Adapted) -> ModelMetadata:
    """It keeps what the next `adapt` needs to start afresh, and which images had labels."""
    tuned_on = (source.card.adaptation or {}).get("tuned_on", [])  # That cannot be undone.
    labelled, classes = sorted({*tuned_on, *fit.digests}), len(source.card.classes)
    card = replace(
        source.card,
        reference=source.reference,
        adaptation={"labelled": labelled, "tuned_on": labelled if fit.tuned else tuned_on},
        rule=None,
        logit_shift=None,
        source_head=None,
        source_reference=None,
    )
    if fit.tuned is not None:  # The features have moved, so the sources' statistics are void.
        return replace(card, reference=FeatureStatistics.fit(*fit.tuned, classes))
    if np.array_equal(fit.head.weight, source.head.weight):
        return replace(card, logit_shift=tuple((source.head.bias - fit.head.bias).tolist()))
    card = replace(card, source_head=np.c_[source.head.weight, source.head.bias])
    if len(fit.features) < FEW_IMAGES:
        return card
    # From now on, novelty and `assess` compare images with this site's.
    site = FeatureStatistics.fit(fit.features, fit.head(fit.features).argmax(axis=1), classes)
    return replace(card, reference=site, source_reference=source.reference)


def require_adaptable(method: type[Method]) -> None:
    name = method.__name__
    if method.depends_on_batch:
        raise AfieldError(f"{name} adapts to each batch by itself, so `adapt` does not apply.")
    if not method.ends_in_head():
        raise AfieldError(f"`adapt` refits the head, and {name} predicts in its own way.")


def source_of(model: Classifier) -> Source:
    """The model's head and statistics from before any `adapt`, so that each starts afresh."""
    layer, card = model.module.head, model.card
    if type(layer) is not torch.nn.Linear or layer.bias is None:
        raise AfieldError("`adapt` refits a linear head, and this model has its own.")
    weight, bias = (each.detach().cpu().numpy() for each in (layer.weight, layer.bias))
    if card.source_head is not None:
        weight, bias = card.source_head[:, :-1], card.source_head[:, -1]
    head = Head(weight.astype(np.float64), bias + np.array(card.logit_shift or 0.0))
    return Source(head, card, card.source_reference or reference_of(model))


def _expected_mix(mix: Shares, classes: list[str]) -> np.ndarray:
    shares = {} if mix in ("even", ["even"]) else parse_shares(mix, classes, "--mix")
    total, others = sum(shares.values()), len(classes) - len(shares)
    if (others and total > 1 + 1e-6) or not (others or total):
        raise AfieldError(
            f"The shares of --mix add up to {total:g}. Give fractions of 1, such as "
            f"{classes[0]}=0.9; the classes that are not named share the rest."
        )
    rest = max(1 - total, 0) / max(others, 1)
    found = np.array([shares.get(place, rest) for place in range(len(classes))])
    return found / found.sum()
