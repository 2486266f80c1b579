"""K-fold cross-validation by group: how a model will do on more images from the same place."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.checks.screening import Screening
from afield.data.names import Part
from afield.data.splits.split import group_ids
from afield.errors import AfieldError, listing
from afield.evaluation.evaluate import write_rows
from afield.evaluation.result import Evaluation, image_rows
from afield.evaluation.robustness import MOST_IMAGES, predict_corrupted, robustness_table
from afield.files import write_json, write_text
from afield.inference.features import extract_features
from afield.metrics.folds import VARIANCE_INFLATION, deal_folds
from afield.metrics.predictions import Predictions
from afield.runs.inputs import RunInputs, classifier_sources
from afield.runs.pipeline import run_pipeline
from afield.runs.prepare import check_batches
from afield.runs.result import Run
from afield.runs.settings import Settings
from afield.runs.stored_groups import config_of_earlier_split, groupings, ignored_groups
from afield.storage.outputs import OutputFolder
from afield.storage.replacement import destination
from afield.storage.run_folder import FINAL_NAME, FOLDS_NAME, RunFolder, runs_in
from afield.studies.crossval.folder import require_planned
from afield.studies.crossval.held_out import Scorer
from afield.studies.crossval.result import ALL_FOLDS, CrossValidation, training_warnings
from afield.views.evaluation import domain_charts
from afield.views.pages import render_page
from afield.views.warnings import score_warnings


def run_kfold(
    scorer: Scorer,
    output: OutputFolder,
    count: int,
    command: str | None,
    *,
    final: bool,
    robustness: bool,
) -> CrossValidation:
    """Each fold is marked as the data's test part, which a run leaves out, and is scored after."""
    inputs, settings, progress, out = scorer.inputs, scorer.settings, scorer.progress, output.path
    sources = classifier_sources(inputs.catalogue, settings.domains)
    check_batches(settings, len(sources))
    catalogue, held, planned, leaks = _plan(scorer, out, sources, count)
    folders = dict(zip(held, planned, strict=False))

    def train(title: str, path: Path) -> Run:
        if progress:
            print(f"{title}, in {path}.", file=sys.stderr)
        return run_pipeline(*planned[path], RunFolder(path), progress=progress)

    predictions: dict[str, Predictions] = {}
    corrupted, runs = [], {}
    for name, part in held.items():
        runs[name] = train(f"Holding out {name} of {count}", folders[name])
        model, images = scorer.open(runs[name], catalogue, part)
        title = "Scoring the held-out images"
        table = extract_features(model, images, title, features=False, progress=progress)
        predictions[name] = table.predictions()
        if robustness:
            most = MOST_IMAGES // count + 1
            corrupted.append(predict_corrupted(model, table, most, progress=progress))
    if final:
        runs["final"] = train("Training on all the data", out / FINAL_NAME)

    pooled, first = Predictions.join(predictions.values()), next(iter(runs.values()))
    about = predictions | {ALL_FOLDS: pooled}, catalogue, first.classes
    scores = Evaluation.of(*about, inflation={ALL_FOLDS: VARIANCE_INFLATION}).to_json()
    unscored = {ALL_FOLDS: sum(map(len, held.values())) - len(pooled.indices)}
    together = {"accuracy": {ALL_FOLDS: scores["accuracy"][ALL_FOLDS]}, "unscored": unscored}
    accuracy = {name: scores["accuracy"][name] for name in held}
    worst = min(accuracy, key=accuracy.__getitem__)
    result = CrossValidation(
        holdout_accuracy=accuracy,
        # A fold of one group says nothing of other groups.
        holdout_interval={name: scores["interval"][name]["accuracy"] or (0, 1) for name in held},
        mean=fmean(accuracy.values()),
        mean_interval=scores["interval"][ALL_FOLDS]["accuracy"],
        worst=accuracy[worst],
        worst_domain=worst,
        folds=[[name] for name in held],
        backbone=first.summary["backbone"],
        pretraining=first.summary["pretraining"],
        model=str(destination(runs["final"].path)) if final else None,
        model_id=runs["final"].summary.get("model_id") if final else None,
        kfold=count,
        scores=scores,
        robustness=robustness_table(corrupted) if robustness else None,
        warnings=leaks + training_warnings(runs) + score_warnings(scores | together),
    )
    rows = [
        row | {"fold": number}
        for number, each in enumerate(predictions.values(), 1)
        for row in image_rows(each, catalogue, first.classes)
    ]
    drawn = domain_charts(scores, ALL_FOLDS, pooled, first.classes)
    shown = {"result": result.to_json(), "scores": scores, "all": ALL_FOLDS, "drawn": drawn}
    page = render_page("kfold.html", name=out.resolve().name, command=command, **shown)
    with output.writing() as staging:
        write_rows(staging / "images.csv", rows)
        write_text(staging / "report.html", page)
        write_json(staging / "crossval.json", result.to_json())
    return result


class _Plan(NamedTuple):
    """Each fold's images; each run's inputs by its folder, the final one last; and warnings."""

    catalogue: Catalogue
    held: dict[str, np.ndarray]
    planned: dict[Path, tuple[RunInputs, Settings]]
    leaks: list[str]


def _plan(scorer: Scorer, out: Path, sources: list[str], count: int) -> _Plan:
    """The folds. Those of a stored cross-validation are dealt again as they first were."""
    today, settings = scorer.inputs, scorer.settings

    def dealt(inputs: RunInputs, linked: bool) -> _Plan:
        screening = inputs.screener.screen(settings.data, sources, scorer.progress)
        pool = screening.catalogue.indices_of(sources)
        pool = pool[screening.catalogue.parts[pool] != Part.TEST]  # The data's own test part.
        groups = group_ids(
            screening.with_near_duplicates_linked(sources) if linked else screening, pool
        )
        catalogue = _with_groups(screening.catalogue, groups)
        held = _deal(catalogue, pool, groups[pool], count, settings.train.seed)
        planned = {
            out / FOLDS_NAME / f"{i}-of-{count}": (_without(inputs, screening, part), settings)
            for i, part in enumerate(held.values(), 1)
        } | {out / FINAL_NAME: (today, settings)}
        require_planned(out, planned)
        leaks = ignored_groups(out, today, inputs) + _parted_copies(screening, sources, held)
        return _Plan(catalogue, held, planned, leaks)

    try:
        return dealt(today, settings.data.links_near_duplicates)
    except AfieldError:
        if stored := config_of_earlier_split(runs_in(out)):
            for inputs in groupings(today, settings.data, stored):
                with suppress(AfieldError):
                    return dealt(inputs, linked=False)
        raise


def _parted_copies(
    screening: Screening, sources: list[str], held: dict[str, np.ndarray]
) -> list[str]:
    folds = np.zeros(len(screening.catalogue), int)
    for number, part in enumerate(held.values(), 1):
        folds[part] = number
    pairs = screening.near_duplicates(sources)
    parted = pairs[folds[pairs].all(axis=1) & np.not_equal(*folds[pairs.T])]
    if not len(parted):
        return []
    return [
        f"{len(np.unique(parted)):,} images have a near-duplicate in another fold, so the scores "
        "are too good. A new cross-validation with the default settings keeps them together."
    ]


def _with_groups(catalogue: Catalogue, groups: np.ndarray) -> Catalogue:
    """Copies and near-duplicates become groups, so that the intervals count them once."""
    rows = catalogue.rows.copy()
    is_grouped = (np.bincount(groups)[groups] > 1) | (rows["group"] != 0)
    rows["group"] = np.where(is_grouped, groups + 1, 0)
    return replace(catalogue, rows=rows)


def _deal(
    catalogue: Catalogue, pool: np.ndarray, groups: np.ndarray, count: int, seed: int
) -> dict[str, np.ndarray]:
    """Each fold's images, from those in `pool`, whose `groups` stay together."""
    labels = catalogue.label_ids[pool]
    if not 2 <= count <= (most := len(np.unique(groups))):
        what = "groups" if catalogue.groups[pool].any() else "distinct images"
        raise AfieldError(f"--kfold must be from 2 to the {most:,} {what}, not {count}.")
    folds = deal_folds(labels, groups, count, seed)
    lone = (catalogue.classes_only_in(pool[folds == n], pool[folds != n]) for n in range(count))
    if rare := sorted(np.concatenate(list(lone))):
        raise AfieldError(
            f"All the images of {listing(catalogue.classes[c] for c in rare)} are in one group or "
            "fold, whose model would never see the class. Add images of it from other groups."
        )
    return {f"fold {fold + 1}": pool[folds == fold] for fold in range(count)}


def _without(inputs: RunInputs, screening: Screening, held: np.ndarray) -> RunInputs:
    """No command repeats a single fold, so its inputs name no data."""
    rows = screening.listed.rows.copy()
    rows["part"][np.delete(np.arange(len(rows)), screening.unreadable)[held]] = Part.TEST
    screener = replace(inputs.screener, listed=replace(screening.listed, rows=rows))
    return replace(inputs, data={}, screener=screener)
