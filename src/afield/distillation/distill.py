"""`afield.distill`: a small, fast model that predicts as another does."""

import copy
import logging
import os
import time
from contextlib import suppress
from dataclasses import asdict
from itertools import compress
from typing import Any

import numpy as np
import torch

from afield.adaptation.derived import site_images
from afield.config.options import Assignments, parse_assignments
from afield.config.sizes import ImageSize
from afield.data.problems import counted
from afield.distillation.measure import agreement, milliseconds
from afield.distillation.metadata import with_metadata
from afield.distillation.settings import resolve
from afield.distillation.split import Split, given_classes
from afield.distillation.student import create_student, train_student
from afield.distillation.views import score_views
from afield.errors import AfieldError, listing
from afield.files import PathLike, write_text
from afield.inference.features import extract_features
from afield.inference.locate import find_model_file, is_onnx
from afield.inference.open import open_model
from afield.inference.predictor import Predictor
from afield.inference.shift_test import compare_batch
from afield.progress import Progress
from afield.runs.result import Run
from afield.runtime.devices import choose_device
from afield.runtime.distributed import Runtime
from afield.storage.outputs import OutputFolder
from afield.storage.run_folder import RunFolder
from afield.version import __version__
from afield.views.pages import render_page

log = logging.getLogger(__name__)

_GOOD_AGREEMENT = 0.9


def distill(
    run: PathLike | Predictor,
    images: Any,
    out: PathLike,
    *,
    test: Any = None,
    backbone: PathLike | None = None,
    image_size: ImageSize | None = None,
    steps: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    set: Assignments = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Train a small student on a teacher's logits and features. `out` is a run like any other.

    Its agreement with the teacher and its speed are in the result's `summary["distilled"]`.

    Args:
        run: The teacher: a run, a site, an ONNX file or a loaded model.
        images: What `predict` takes, from where the student will work. No label is read. The
            teacher's training images are added, if they are still where its run read them.
        test: Images to measure the agreement on. They and their groups are not trained on. By
            default, a fifth of `images`.
        backbone: The student's. By default DINOv2-small at 70 pixels.
        set: Settings of the sections data, model, train, optim, augment and distill.
        overwrite: Replace the run in `out`.
        options: `method` of `afield.load`.
    """
    began, flags = time.monotonic(), {"model.backbone": backbone, "model.image_size": image_size}
    settings = resolve(set, flags | {"train.steps": steps, "train.seed": seed})
    reading = {key: x for key, x in parse_assignments(set).items() if key.startswith("data.")}
    runtime = Runtime(choose_device(str(device)), Progress(progress))
    if not isinstance(run, Predictor) and not is_onnx(find_model_file(run)):
        options["device"] = str(runtime.device)
    original = open_model(run, reading, **options)
    teacher = _as_teacher(original)
    inputs = [original, images, test, settings.model.backbone, settings.model.weights]
    output = OutputFolder.for_run(out, inputs=inputs, overwrite=overwrite)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.train.seed)
        student = create_student(settings, teacher)
        split = Split.read(teacher, images, test, reading, settings.distill, progress)
        views = score_views(teacher, split, student.spec.image_size, settings, runtime)
        module, records = train_student(student, views, split, settings, runtime)
    model = with_metadata(module, teacher, split, runtime)

    tested = extract_features(model, split.test, "Testing", cached=False, progress=progress)
    frame = split.test.catalogue.source(int(tested.ids[0]))
    about = {
        "run": teacher.path and os.fspath(teacher.path.absolute()),
        "parent": teacher.model_id,
        "trained_on": len(split.training),
        "source_images": len(split.sources or ()),
        "views": len(views.pixels),
        **agreement(
            split.test.take(np.isin(split.test.ids, tested.ids)), tested.logits, model.classes
        ),
        "milliseconds": {
            "student": milliseconds(model, frame),
            "teacher": milliseconds(teacher, frame),
        },
    }
    warnings = _warnings(original, split, about)
    for warning in warnings:
        log.warning("%s", warning)
    about["warnings"] = [*dict.fromkeys(split.training.warnings + split.test.warnings), *warnings]
    summary = {
        "model_id": model.model_id,
        "classes": model.classes,
        "sources": model.sources,
        "validation_accuracy": None,  # No image had a label.
        "holdout_accuracy": {},
        "backbone": student.spec.name,
        "pretraining": student.spec.pretraining,
        "image_size": student.spec.image_size,
        "distilled": about,
    }
    config = _source_data(teacher) | {"afield_version": __version__}
    config["site_images"] = site_images(images)
    config["distilled"] = {"run": about["run"], "parent": about["parent"], **asdict(settings)}
    page = render_page("distilled.html", name=output.path.resolve().name, summary=summary)
    with output.writing() as staging:
        folder = RunFolder(staging)
        folder.start(config)
        model.save(folder.model)
        folder.write_records(records)
        write_text(folder.report, page)
        folder.finish(summary | {"seconds": round(time.monotonic() - began, 2)})
    return Run.read(RunFolder(output.path))


def _as_teacher(model: Predictor) -> Predictor:
    """The model without its decision rule, if a student can imitate it."""
    if model.depends_on_batch:
        raise AfieldError(
            "This model's prediction depends on the other images in its batch, which a student "
            "cannot learn. Distill a model that was trained with another --method."
        )
    if (reference := model.metadata.reference) and reference.ends_in_novelty:
        raise AfieldError(
            "An anomaly detector cannot be distilled: a student learns only from the images that "
            "it is shown, and would miss new defects. Train the detector on a smaller --backbone."
        )
    model.require_whole_images("distill")
    teacher = copy.copy(model)
    teacher.rule = None
    return teacher


def _warnings(teacher: Predictor, split: Split, about: dict[str, Any]) -> list[str]:
    warnings, table = list(split.warnings), split.training
    if teacher.rule:
        warnings.append(
            "The decision rule and its guarantee were the teacher's, and are dropped. Run "
            "`afield calibrate` on the student."
        )
    reference, sources = teacher.metadata.reference, max(len(teacher.sources), 1)
    if not reference or compare_batch(table.features, reference, sources).verdict == "shifted":
        warnings.append(
            "These images are unlike those that the teacher knows, and the student learns its "
            "mistakes too. Measure the teacher here with `afield evaluate`, and adapt it first."
        )
    counts = given_classes(table.target, table.logits).sum(axis=0)
    if absent := [*compress(teacher.classes, counts == 0)]:
        warnings.append(
            f"The teacher finds {listing(absent)} in none of the {counted(len(table), 'image')} "
            "that the student trained on, so the student may never predict that here."
        )
    rows = about["classes"].items()
    missed = [name for name, row in rows if row["images"] and row["interval"][1] < _GOOD_AGREEMENT]
    if missed or about["agreement"] < _GOOD_AGREEMENT:
        where = f", above all where that finds {listing(missed)}" if missed else ""
        warnings.append(
            f"The student often differs from the teacher{where}. Compare them on labelled images "
            "with `afield evaluate --compare`, or give more images."
        )
    own, other = about["milliseconds"].values()
    if other and own >= other:
        warnings.append("The student is no faster than the teacher.")
    return warnings


def _source_data(teacher: Predictor) -> dict[str, Any]:
    """From the teacher's config.json, where its data lies and how that is read."""
    if teacher.path:
        with suppress(AfieldError, KeyError, TypeError):  # A model file may stand alone.
            config = RunFolder(teacher.path.parent).read_config()
            return {"data": config["data"], "settings": {"data": config["settings"]["data"]}}
    return {}
