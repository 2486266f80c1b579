"""`afield.adapt`: a copy of a model, adjusted to a new site."""

import logging
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import chdtrc

from afield.adaptation.assess import fitting_order
from afield.adaptation.derived import DerivedRun
from afield.adaptation.fractions import Fractions, parse_fractions
from afield.adaptation.inputs import TO_FIT, TO_MEASURE, Labels, group_names, groups_of, site_table
from afield.adaptation.new_classes import with_classes
from afield.adaptation.refit import recentre, refit_to_prior
from afield.adaptation.rules import marks_of
from afield.adaptation.sampling import sampling_weights, stratify
from afield.adaptation.source import Source, adapted_model
from afield.adaptation.tuning import should_tune, try_tuning
from afield.adaptation.update import Update, update
from afield.config.options import Assignments
from afield.data.open import DataSource
from afield.data.problems import counted
from afield.data.similarity.fingerprints import digests_of
from afield.errors import AfieldError, listing, unknown_name
from afield.files import PathLike
from afield.inference.features import FeatureTable, extract_features
from afield.inference.open import open_model
from afield.inference.overlap import find_overlap
from afield.inference.predictor import Predictor
from afield.runs.result import Run
from afield.targets import Target

log = logging.getLogger(__name__)

_IMAGES_FOR_PRIOR, _NAMES_SHOWN = 20, 5
_WHOLE_SITE = 100  # So many labelled images are taken for the site, if it has few others.

_Adapted = tuple[Predictor, np.ndarray, dict[str, Any]]  # With its logits for the site's images.


def adapt(
    run: PathLike | Predictor,
    images: Any,
    out: PathLike,
    *,
    labels: DataSource | None = None,
    add_class: str | Sequence[str] = (),
    mix: Fractions | None = None,
    tune: bool | None = None,
    set: Assignments = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Refit a model to a new site. `out` is a run like any other, and `run` stays as it is.

    What it did is in the result's `summary["adapted"]`. If the labels show the result to be worse
    than `run`, nothing is written, and an `AfieldError` says why.

    Args:
        run: A run, or an ONNX file.
        images: What `predict` takes. No label or folder name is read from them.
        labels: Labelled images of the site: the CSV of `assess`'s page, or any other DATA.
        add_class: Classes of the labels that the model lacks and is to learn. Any other label that
            it lacks is an error.
        mix: The site's class prior, as {"cat": 0.9} or "even". Other classes split the rest.
        tune: Whether to tune the backbone too, which is kept if it beats the head alone on held-out
            labels. By default it is tried once the labels are many.
        set: `data.*` settings for reading the images and labels.
        overwrite: Replace the run in `out`.
        options: Those of `afield.load`.
    """
    if labels is None and (tune or add_class):
        flag = "--tune" if tune else "--add-class"
        raise AfieldError(f"{flag} needs labelled images. Give them with --labels.")
    model = open_model(run, set, **options)
    Source.of(model)  # It refuses a model that cannot be adapted.
    if model.metadata.is_detector and (tune or labels is None):
        raise AfieldError(
            "An anomaly detector is adapted only with --labels, and without --tune. For a new "
            "site, `afield calibrate` it on good images from there, or `afield train` on them."
        )
    if model.target.multi_label and (labels is None or mix or tune):
        raise AfieldError(
            "A multi-label model is adapted with --labels, and without --mix or --tune. "
            "`afield assess` draws images to label."
        )
    derived = DerivedRun(model, out, [images, labels], overwrite, images)
    old, model = model, with_classes(model, add_class or ())
    added = [name for name in model.classes if name not in old.classes]
    prior = _class_prior(mix, model.classes) if mix else None
    given = None if labels is None else Labels.read(model, labels, set, progress)
    if given is not None:
        _require_classes(given.table, model.classes, added)
    site = site_table(model, images, set, progress)
    if given is None:
        adapted, logits, about = _without_labels(model, site, prior)
    else:
        adapted, logits, about = _with_labels(model, site, given, prior, tune, progress)

    if added:
        adapted, about["added_classes"] = adapted.derive(parent=old.model_id), added
    if old.rule:
        about["warnings"].append(
            "The decision rule was the old model's, and is dropped. Run `afield calibrate` again."
        )
    for warning in about["warnings"]:
        log.warning("%s", warning)
    predicted = Target().predict(logits)
    if prior is None or about["class_mix_basis"] != "stated":
        prior = np.bincount(predicted, minlength=len(model.classes)) / len(site)
    changed = predicted != Target().predict(site.logits)
    if (present := adapted.target.present(logits)) is not None:
        prior, changed = present.mean(axis=0), (present != model.target.present(site.logits)).any(1)
    about |= {
        "images": len(site),
        "changed": float(changed.mean()),
        "class_mix": dict(zip(model.classes, prior.tolist(), strict=True)),
        "warnings": [*site.warnings, *(given.table.warnings if given else ()), *about["warnings"]],
    }
    return derived.write(adapted, "adapted", about)


def _without_labels(model: Predictor, site: FeatureTable, prior: np.ndarray | None) -> _Adapted:
    source = Source.of(model, original=not _adapting_images(model))
    features = site.features.astype(np.float64)
    warnings = []
    if prior is not None and len(site) < _IMAGES_FOR_PRIOR:
        warnings.append(f"--mix needs {_IMAGES_FOR_PRIOR} images or more, so it is not used.")
        prior = None
    about = {"class_mix_basis": "estimated" if prior is None else "stated", "warnings": warnings}
    if prior is None and source.reference is None:
        about["warnings"] = [
            "A zero-shot model has no source images to measure a shift from, so its predictions "
            "stay as they are. State the class prior with --mix, or give --labels."
        ]
        return adapted_model(model, source.head, features), source.head(features), about
    if prior is None:
        head = recentre(source, features)
        return adapted_model(model, head, features[:0]), head(features), about
    head = refit_to_prior(source, features, prior)
    return adapted_model(model, head, features), head(features), about


def _with_labels(
    model: Predictor,
    site: FeatureTable,
    given: Labels,
    prior: np.ndarray | None,
    tune: bool | None,
    progress: bool,
) -> _Adapted:
    usable, warnings = _usable(given.table)
    table = given.table.take(usable)
    assert table.labels is not None
    labels, target = table.labels, Target.of(table.labels)
    counts = np.array([np.sum(marks_of(labels, c) == 1) for c in range(len(model.classes))])
    if missing := [name for name, count in zip(model.classes, counts, strict=True) if not count]:
        warnings.append(
            f"No image is labelled {listing(missing)}. The model keeps what it knew of "
            f"{'them' if missing[1:] else 'it'}, but nothing here checks that."
        )
    fair = np.isin(given.purposes[usable], (TO_FIT, TO_MEASURE))
    fair |= not fair.any() and _is_fair(model, site, given)

    # Earlier labels live on in the current head, so it is the start unless they are all here again.
    seen = find_overlap(model.metadata, table).images.get("adapting", np.zeros(len(table), bool))
    afresh = seen.sum() >= _adapting_images(model)
    if not afresh:
        warnings.append(
            f"The model was adapted on {counted(_adapting_images(model), 'label')}, and not all "
            "are among these. It goes on from its current head; giving all the labels is better."
        )
    if not afresh or (model.metadata.adaptation or {}).get("tuned_on"):
        fair &= ~seen

    source = Source.of(model, original=afresh)
    others = site.take(~np.isin(digests_of(site.fingerprints), digests_of(table.fingerprints)))
    features = np.concatenate([table.features, others.features])
    logits = source.head(features)
    classes = np.append(target.strata(labels), Target().predict(logits[len(table) :]))
    strata = stratify(logits)
    if prior is not None and _contradict(labels[fair], strata, np.flatnonzero(fair), prior):
        warnings.append("The labels speak against the class prior of --mix, so it is not used.")
        prior = None
    design: dict[str, Any] = {
        "current": table.logits,
        "strata": strata,
        "groups": groups_of([table, others], classes),
        "fair": fair,
        "seen": seen & afresh,
        "skipped": int((~given.no_class).sum()),
        "class_prior": prior,
        "thresholds": model.metadata.thresholds,
    }
    found, tuning = update(source, features, np.arange(len(table)), labels, **design), None
    start, site_features = model, site.features
    if not target.multi_label and (should_tune(model, counts, found) if tune is None else tune):
        tried = try_tuning(model, source, table, others, design, progress)
        scores = {"before": tried.head_alone.after.value, "after": tried.update.after.value}
        tuning = scores | {"gain": tried.gain, "images": tried.update.scored}
        if tried.gain > 0:
            start, features, found = tried.model, tried.features, tried.update
            site_features = extract_features(start, site, progress=progress).features
    if found.refused:
        raise AfieldError(
            f"{found.reason} Nothing was written. Keep the current model, or label more images."
        )
    record = model.metadata.seen.without("calibration")
    record = record.add("adapting", table.fingerprints, group_names(table))
    adapted = adapted_model(start, found.head, features, labels, seen=record, parent=model.model_id)
    about = {
        "labels": dict(zip(model.classes, counts.tolist(), strict=True)),
        "class_mix_basis": "estimated" if prior is None else "stated",
        "skipped": design["skipped"],
        **_estimates(found),
        "tuned": start is not model,
        "tuning": tuning,
        "warnings": warnings,
    }
    return adapted, found.head(site_features), about


def _require_classes(table: FeatureTable, classes: list[str], added: list[str]) -> None:
    """A label that the model lacks may be a typing error, and so may a class with no label."""
    if names := table.unknown_classes:
        flags = " ".join(f"--add-class {shlex.quote(name)}" for name in names[:_NAMES_SHOWN])
        others = f" The model also lacks {listing(names[1:])}." * (len(names) > 1)
        raise AfieldError(
            f"{unknown_name('class', names[0], classes)}{others} Correct the labels or, to teach "
            f"the model a new class, pass {flags}."
        )
    if unused := [name for name in added if not np.any(table.labels == classes.index(name))]:
        raise AfieldError(
            f"No image is labelled {listing(unused)}, so --add-class has nothing to learn from. "
            "Check its spelling, or label about five images of the class."
        )


def _usable(table: FeatureTable) -> tuple[np.ndarray, list[str]]:
    """One row for each image that has one label."""
    assert table.labels is not None
    warnings, digests = [], digests_of(table.fingerprints)
    pairs = np.c_[digests.astype(int), table.labels]
    rows = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
    images, counts = np.unique(digests[rows], return_counts=True)
    if (torn := np.isin(digests[rows], images[counts > 1])).any():
        warnings.append(
            f"{counted(int((counts > 1).sum()), 'image')} with several different labels went "
            f"unused: {listing(dict.fromkeys(table.take(rows[torn]).names), 4)}."
        )
    unknown = (table.labels[rows] < 0).reshape(len(rows), -1).all(axis=1)
    if (torn | unknown).all():
        raise AfieldError(f"No label can be used. {' '.join(warnings)}")
    return rows[~(torn | unknown)], warnings


def _is_fair(model: Predictor, site: FeatureTable, given: Labels) -> bool:
    """Whether labels that do not say how they were drawn are the first of `assess`'s draw."""
    asked = np.unique(digests_of(np.concatenate([each.fingerprints for each in given.tables])))
    if len(site) < 2 * len(asked) < 2 * _WHOLE_SITE:
        return False
    order = digests_of(site.fingerprints)[fitting_order(model, site)]
    # Another runtime's logits may move a few images between strata.
    return bool(np.isin(asked, order[: int(1.1 * len(asked)) + 1]).mean() >= 0.9)


def _contradict(
    labels: np.ndarray, strata: np.ndarray, rows: np.ndarray, prior: np.ndarray
) -> bool:
    """Whether fairly drawn labels reject a class prior, by a χ² test on their effective number."""
    if not len(labels):
        return False
    weights = sampling_weights(strata, rows)
    observed = np.bincount(labels, weights, len(prior)) * weights.sum() / (weights @ weights)
    expected = observed.sum() * prior
    return bool(
        chdtrc(len(prior) - 1, np.sum((observed - expected) ** 2 / (expected + 0.5))) < 0.01
    )


def _adapting_images(model: Predictor) -> int:
    """The number of labelled images that the model has been adapted on."""
    batches = (each for each in model.metadata.seen.batches if each.role == "adapting")
    return len({int(digest) for each in batches for digest in digests_of(each.fingerprints)})


def _estimates(found: Update) -> dict[str, Any]:
    scores = {"before": found.before, "after": found.after, "gain": found.gain}
    outcome = "gain" if found.gain.low > 0 else "unclear" if found.gain.value > 0 else "no gain"
    validation = {name: each.value for name, each in scores.items()} | {
        "images": found.scored,
        "interval": {name: [each.low, each.high] for name, each in scores.items()},
    }
    return {
        "cross_validation": validation,
        "outcome": outcome if found.measured else "unmeasured",
        "advice": found.advice,
        "reason": found.reason,
    }


def _class_prior(mix: Fractions, classes: list[str]) -> np.ndarray:
    stated = {} if mix in ("even", ["even"]) else parse_fractions(mix, classes, "--mix")
    total, others = sum(stated.values()), len(classes) - len(stated)
    if (others and total > 1 + 1e-6) or not (others or total):
        raise AfieldError(
            f"The fractions of --mix add up to {total:g}. Give fractions of 1, such as "
            f"{classes[0]}=0.9; the classes that are not named split the rest."
        )
    rest = max(1 - total, 0) / max(others, 1)
    found = np.array([stated.get(name, rest) for name in classes])
    return found / found.sum()
