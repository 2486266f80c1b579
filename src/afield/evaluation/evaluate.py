"""`afield.evaluate`: the acceptance test of a model."""

import datetime
import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from afield.config.options import Assignments
from afield.data.open import DataSource
from afield.errors import AfieldError, listing
from afield.evaluation.comparison import compare
from afield.evaluation.result import Evaluation, image_rows, with_near_duplicates
from afield.evaluation.robustness import predict_corrupted, robustness_table
from afield.files import PathLike, write_json, write_text
from afield.inference.features import FeatureTable, extract_features
from afield.inference.image_set import ImageSet
from afield.inference.open import open_model
from afield.inference.overlap import find_seen, knows_its_images
from afield.inference.prediction import boxes_cell
from afield.inference.predictor import Predictor
from afield.metrics.criteria import overall_verdict, parse_criteria
from afield.metrics.estimates import proportion_interval
from afield.storage.outputs import OutputFolder
from afield.views.evaluation import evaluation_page
from afield.views.spreadsheet import as_csv, path_cell
from afield.views.warnings import score_warnings

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_FILES = ("evaluation.json", "images.csv", "report.html")


def evaluate(
    run: PathLike | Predictor | Sequence[PathLike | Predictor],
    data: DataSource,
    *,
    domain: str | Sequence[str] | None = None,
    out: PathLike | None = None,
    require: str | Sequence[str] | None = None,
    notes: str | Sequence[str] | None = None,
    robustness: bool = False,
    set: Assignments = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Score a model, under its decision rule, on every image of `data` or of the named domains.

    An image of a class that the model lacks counts as wrong.

    Args:
        run: The model. In a list, the first is tested, and is compared with each of the others.
        out: A folder for report.html, images.csv and evaluation.json.
        require: Criteria such as "recall:crack>=0.95", which each domain must meet.
        notes: Sentences for the top of the report.
        robustness: Also score 200 of the images under blur, noise, colour and scale.
        set: `data.*` settings. The run's own data is read as the run read it.
        overwrite: Write the report even if a file in `out` was edited. That file is kept.
        options: Those of `load`.
    """
    runs: list[Any] = list(run) if isinstance(run, list | tuple) else [run]
    if not runs:
        raise AfieldError("The list of models to evaluate is empty.")
    how: dict[str, Any] = {"inputs": [runs, data], "overwrite": overwrite}
    output = None if out is None else OutputFolder(out, "evaluation", _FILES, **how)
    model, *baselines = (open_model(each, set, **options) for each in runs)
    criteria = parse_criteria(require, model.classes, model.target.multi_label)
    if baselines or robustness:
        for each in (model, *baselines):
            each.require_one_label("Comparing models" if baselines else "--robustness")
    images = ImageSet.labelled(model, data, domain=domain, set=set)
    table = _score(model, images, progress, digest=_digest)
    table, left_out = _with_defects(model, table) if model.metadata.is_detector else (table, [])
    seen, overlaps = find_seen(model, table)
    scores = unseen = _scores(model, table)
    if len(seen):
        unseen = _scores(model, table.take(~np.isin(table.ids, seen)))
    judged = [each.judge(unseen.to_json(), name) for each in criteria for name in scores.images]

    unscored = {name: len(images.by_domain()[name]) - n for name, n in scores.images.items()}
    warnings = [*images.warnings, *_unknown_classes(table), *left_out, *overlaps]
    warnings += score_warnings(scores.to_json() | {"unscored": unscored})
    if skipped := len(images.catalogue.skipped):
        warnings.append(
            f"{skipped:,} image(s) have no label. If they are hard, the scores are too good."
        )
    if criteria and not knows_its_images(model):
        warnings.append(
            "An earlier release trained this model, and kept no record of the training images. "
            "The result holds only if none of them is in this data."
        )
    comparison, private = [], [seen]
    for baseline in baselines:
        other = _score(baseline, table.for_model(baseline), progress)
        private.append(find_seen(baseline, other)[0])
        comparison.append(compare(model, table, baseline, other, np.union1d(seen, private[-1])))
    about = images.catalogue, model.classes, model.rule
    rows: list[Any] = list(image_rows(table.predictions(), *about))
    for row, boxes in zip(rows, table.boxes, strict=True) if table.boxes is not None else ():
        row["boxes"] = boxes_cell(boxes)
    scores = replace(
        scores,
        warnings=warnings,
        rows=rows,
        model_id=model.model_id,
        precision=model.precision,
        adapted=model.adapted,
        date=datetime.date.today().isoformat(),
        data_fingerprint=_fingerprint(table),
        seen={
            name: {"images": count, "accuracy": unseen.accuracy.get(name)}
            for name, total in scores.images.items()
            if (count := total - unseen.images.get(name, 0))
        },
        criteria=judged or None,
        verdict=overall_verdict(judged),
        comparison=comparison or None,
    )
    if robustness:
        corrupted = predict_corrupted(model, table, progress=progress)
        scores = replace(scores, robustness=robustness_table([corrupted]))
    if output is not None:
        notes = [notes] if isinstance(notes, str) else list(notes or ())
        document = {"format_version": FORMAT_VERSION, **scores.to_json(), "notes": notes}
        hidden = np.isin(table.ids, np.concatenate(private))
        page = evaluation_page(document, rows, model, table, hidden)
        with output.writing() as folder:
            write_json(folder / "evaluation.json", document)
            write_rows(folder / "images.csv", [row | {"model_id": model.model_id} for row in rows])
            write_text(folder / "report.html", page)
    return scores


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """A row for each image, as CSV."""
    cells = [
        row | {"path": path_cell(row["path"]), "confidence": round(row["confidence"], 6)}
        for row in rows
    ]
    write_text(path, as_csv(cells))


def _score(model: Predictor, images: ImageSet, progress: bool, **extras: Any) -> FeatureTable:
    # Features tell whether two patients of one name are from the same site.
    how: dict[str, Any] = {"features": bool(images.groups.any()), "progress": progress}
    return extract_features(model, images, "Evaluating", extras=extras, **how)


def _scores(model: Predictor, table: FeatureTable) -> Evaluation:
    parts = table.by_domain()
    predictions = {name: part.predictions() for name, part in parts.items()}
    fingerprints = {name: part.fingerprints for name, part in parts.items()}
    about = table.catalogue, model.classes, model.rule
    scores = Evaluation.of(predictions, *about, fingerprints=fingerprints)
    if not model.metadata.marks_unknown:
        return scores
    return replace(scores, unknown={name: _marked(model, part) for name, part in parts.items()})


def _marked(model: Predictor, table: FeatureTable) -> dict[str, Any]:
    assert table.unknown is not None
    assert table.labels is not None
    known = model.metadata.known(table.labels)
    groups = with_near_duplicates(table.groups, table.fingerprints, table.labels)
    return {
        name: {
            "images": int(rows.sum()),
            "fraction": float(table.unknown[rows].mean()) if rows.any() else None,
            "interval": proportion_interval(table.unknown, rows, groups),
        }
        for name, rows in (("known", known), ("others", ~known))
    }


def _with_defects(model: Predictor, table: FeatureTable) -> tuple[FeatureTable, list[str]]:
    """Without the domains that are all good, where passing every image would score 100%."""
    kept, sentences = np.ones(len(table), bool), []
    for name, part in table.by_domain().items():
        if not np.any(part.labels):
            kept &= ~np.isin(table.ids, part.ids)
            alarms = np.count_nonzero(model.target.predict(part.logits))
            sentences.append(
                f"All {len(part):,} images of {name} are '{model.classes[0]}', so they give an "
                f"anomaly detector no accuracy. It raises a false alarm for {alarms:,} of them."
            )
    if not kept.any():
        raise AfieldError(f"{' '.join(sentences)} Add some images of defects.")
    return table.take(kept), sentences


def _unknown_classes(table: FeatureTable) -> list[str]:
    if not (names := listing(table.unknown_classes)):
        return []
    count = int((table.predictions().labels < 0).sum())
    log.warning("%s", warning := f"The model lacks {names}, so {count:,} image(s) count as wrong.")
    return [warning]


def _digest(image: Image.Image, source: Any) -> str:
    """Of the file where there is one, since the decoded size depends on the model."""
    if isinstance(source, str | Path):
        with Path(source).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(source if isinstance(source, bytes) else image.tobytes()).hexdigest()


def _fingerprint(table: FeatureTable) -> str:
    """Of the scored images and their labels, whatever their names, folders and order."""
    labels = list(map(table.catalogue.label, table.ids.tolist()))
    pairs = sorted(zip(table.extras["digest"].tolist(), labels, strict=True))
    return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:16]
