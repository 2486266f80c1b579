"""K-fold cross-validation by group: how a model will do on more images from the same place."""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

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
from afield.runs.inputs import RunInputs, choose_domains
from afield.runs.pipeline import run_pipeline
from afield.runs.prepare import check_batches
from afield.runs.result import Run
from afield.storage.outputs import OutputFolder
from afield.storage.replacement import destination
from afield.storage.run_folder import FINAL_NAME, FOLDS_NAME, RunFolder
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
    sources = choose_domains(inputs.catalogue, settings.domains)[0]
    check_batches(settings, len(sources))
    screening = inputs.screener.screen(settings.data, sources, progress)
    pool = screening.catalogue.indices_of(sources)
    pool = pool[screening.catalogue.parts[pool] != Part.TEST]  # The data's own test part stays out.
    linked = settings.data.links_near_duplicates
    groups = group_ids(
        screening.with_near_duplicates_linked(sources) if linked else screening, pool
    )
    catalogue = _with_groups(screening.catalogue, groups)
    held = _deal(catalogue, pool, groups[pool], count, settings.train.seed)
    folders = {name: out / FOLDS_NAME / f"{i}-of-{count}" for i, name in enumerate(held, 1)}
    own = {folders[name]: _without(inputs, screening, part) for name, part in held.items()}
    planned = {path: (each, settings) for path, each in {**own, out / FINAL_NAME: inputs}.items()}
    require_planned(out, planned)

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
        warnings=training_warnings(runs) + score_warnings(scores | together),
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
