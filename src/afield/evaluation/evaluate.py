"""`afield.evaluate`: the acceptance test of a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from afield.config.options import Assignments
from afield.data.open import DataSource
from afield.evaluation.result import Evaluation, image_rows
from afield.evaluation.robustness import corrupted_answers, robustness_table
from afield.files import PathLike, write_json, write_text
from afield.inference.labelled import LabelledImages
from afield.inference.open import load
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
    model = run if isinstance(run, Predictor) else load(run, **options)
    images = LabelledImages.open(model, data, domain=domain, set=set, progress=progress)
    warnings = _warnings(images, model)
    answers, about = images.predict(model, "Evaluating"), (images.catalogue, model.classes)
    scores = Evaluation.of(answers, *about, model.rule)
    unscored = {name: len(images.parts[name]) - count for name, count in scores.images.items()}
    scores = replace(
        scores,
        warnings=warnings + score_warnings(scores.to_json() | {"unscored": unscored}),
        rows=[row for each in answers.values() for row in image_rows(each, *about, model.rule)],
    )
    if robustness:
        table = robustness_table([corrupted_answers(model, images.loader, images.indices)])
        scores = replace(scores, robustness=table)
    if folder is not None:
        document = {"format_version": FORMAT_VERSION, **scores.to_json(), "adapted": model.adapted}
        write_json(folder / "evaluation.json", document)
        write_rows(folder / "images.csv", scores.rows or [])
        name = model.path.resolve().parent.name if model.path else "The model"
        page = evaluation_page(name, document, answers, model.classes, model.sources, model.rule)
        write_text(folder / "report.html", page)
    return scores


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """A row for each image, as CSV."""
    cells = [
        row | {"path": path_cell(row["path"]), "confidence": round(row["confidence"], 6)}
        for row in rows
    ]
    write_text(path, as_csv(cells))


def _warnings(images: LabelledImages, model: Predictor) -> list[str]:
    found = []
    if len(unknown := images.unknown()):
        names = images.unknown_classes()
        found.append(f"The model lacks {names}, so {len(unknown):,} image(s) count as wrong.")
        log.warning("%s", found[0])
    steps = {"adapted": model.card.adaptation, "calibrated": model.rule and model.rule.about}
    for step, record in steps.items():
        if len(used := images.among((record or {}).get("labelled"))):
            found.append(
                f"The model was {step} with the labels of {len(used):,} of these images, so the "
                "figures are too good. An acceptance test needs other images."
            )
    return found
