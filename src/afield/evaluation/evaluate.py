"""`afield.evaluate`: the acceptance test of a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from afield.config.options import Assignments
from afield.data.open import DataSource
from afield.data.similarity.fingerprints import digests_of
from afield.errors import listing
from afield.evaluation.result import Evaluation, image_rows
from afield.evaluation.robustness import predict_corrupted, robustness_table
from afield.files import PathLike, write_json, write_text
from afield.inference.features import FeatureTable, extract_features
from afield.inference.image_set import ImageSet
from afield.inference.open import open_model
from afield.inference.predictor import Predictor
from afield.storage.reports import FORMAT_VERSION, require_free
from afield.views.evaluation import evaluation_page
from afield.views.spreadsheet import as_csv, path_cell
from afield.views.warnings import score_warnings

log = logging.getLogger(__name__)

_FILES = ("evaluation.json", "images.csv", "report.html")


def evaluate(
    run: PathLike | Predictor,
    data: DataSource,
    *,
    domain: str | Sequence[str] | None = None,
    out: PathLike | None = None,
    robustness: bool = False,
    set: Assignments = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Score a model, under its decision rule, on every image of `data` or of the named domains.

    An image of a class that the model lacks counts as wrong.

    Args:
        out: A folder for report.html, images.csv and evaluation.json.
        robustness: Also score 200 of the images under blur, noise, colour and scale.
        set: `data.*` settings. The run's own data is read as the run read it.
        options: Those of `load`.
    """
    folder = None if out is None else require_free(out, _FILES)
    model = open_model(run, set, **options)
    images = ImageSet.labelled(model, data, domain=domain, set=set)
    table = extract_features(model, images, "Evaluating", features=False, progress=progress)
    warnings = [*images.warnings, *_warnings(table, model)]
    predictions = {name: part.predictions() for name, part in table.by_domain().items()}
    about = images.catalogue, model.classes
    scores = Evaluation.of(predictions, *about, model.rule)
    unscored = {name: len(part) - scores.images[name] for name, part in images.by_domain().items()}
    scores = replace(
        scores,
        warnings=warnings + score_warnings(scores.to_json() | {"unscored": unscored}),
        rows=[row for each in predictions.values() for row in image_rows(each, *about, model.rule)],
    )
    if robustness:
        corrupted = predict_corrupted(model, table, progress=progress)
        scores = replace(scores, robustness=robustness_table([corrupted]))
    if folder is not None:
        document = {"format_version": FORMAT_VERSION, **scores.to_json(), "adapted": model.adapted}
        write_json(folder / "evaluation.json", document)
        write_rows(folder / "images.csv", scores.rows or [])
        name = model.path.resolve().parent.name if model.path else "The model"
        page = evaluation_page(
            name, document, predictions, model.classes, model.sources, model.rule
        )
        write_text(folder / "report.html", page)
    return scores


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """A row for each image, as CSV."""
    cells = [
        row | {"path": path_cell(row["path"]), "confidence": round(row["confidence"], 6)}
        for row in rows
    ]
    write_text(path, as_csv(cells))


def _warnings(table: FeatureTable, model: Predictor) -> list[str]:
    found = []
    if names := listing(table.unknown_classes):
        count = np.count_nonzero(table.predictions().labels < 0)
        found.append(f"The model lacks {names}, so {count:,} image(s) count as wrong.")
        log.warning("%s", found[0])
    steps = {"adapted": model.metadata.adaptation, "calibrated": model.rule and model.rule.about}
    for step, record in steps.items():
        if used := np.isin(
            digests_of(table.fingerprints), (record or {}).get("labelled", [])
        ).sum():
            found.append(
                f"The model was {step} with the labels of {used:,} of these images, so the "
                "figures are too good. An acceptance test needs other images."
            )
    return found
