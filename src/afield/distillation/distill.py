"""`afield.distill`: a small, fast model that predicts as another does."""

import time
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from afield.adaptation.inputs import group_names, groups_of
from afield.config.options import Assignments, parse_assignments
from afield.data.loading.reader import CatalogueReader
from afield.distillation.settings import resolve
from afield.distillation.student import create_student, train_student
from afield.distillation.views import score_views, strata_of
from afield.files import PathLike
from afield.inference.backends.torch import Classifier
from afield.inference.features import extract_features
from afield.inference.image_set import ImageSet, source_images
from afield.inference.novelty import FeatureStatistics
from afield.inference.open import open_model
from afield.inference.predictor import Predictor
from afield.inference.scoring import Loader
from afield.metrics.folds import deal_folds
from afield.progress import Progress
from afield.runs.result import Run
from afield.runtime.devices import choose_device
from afield.runtime.distributed import Runtime
from afield.seeds import stream
from afield.storage.outputs import OutputFolder
from afield.storage.run_folder import RunFolder
from afield.version import __version__


def distill(
    run: PathLike | Predictor,
    images: Any,
    out: PathLike,
    *,
    backbone: PathLike | None = None,
    image_size: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    set: Assignments = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Run:
    """Train a small student on a teacher's logits and features for unlabelled images."""
    began = time.monotonic()
    flags = {"model.backbone": backbone, "model.image_size": image_size}
    settings = resolve(set, flags | {"train.steps": steps, "train.seed": seed})
    reading = {k: x for k, x in parse_assignments(set).items() if k.startswith("data.")}
    teacher = open_model(run, reading, device=device)
    output = OutputFolder.for_run(out, inputs=[teacher, images], overwrite=overwrite)
    runtime = Runtime(choose_device(device), Progress(progress))
    torch.manual_seed(settings.train.seed)
    student = create_student(settings)
    site = extract_features(teacher, ImageSet.unlabelled(images, reading), progress=progress)
    strata = strata_of(site)
    held = deal_folds(strata, groups_of([site], strata), 5) == 4
    training, count = site.take(~held), settings.distill.views
    tables = [(training, count)]
    of_sources = int(settings.distill.sources * count)
    if teacher.path and (
        files := source_images(teacher.path.parent, of_sources, stream("sources"))
    ):
        sources = extract_features(teacher, files, progress=progress)
        tables = [(training, count - of_sources), (sources, of_sources)]
    views = score_views(teacher, tables, student.spec.image_size, settings, runtime)
    reader = CatalogueReader(site.catalogue, teacher.preprocessing, 1)
    loader = Loader(reader, views.logits.argmax(axis=1), runtime)
    module, records = train_student(student, views, teacher.target.multi_label, settings, loader)
    metadata = replace(
        teacher.metadata,
        **dict.fromkeys(("reference", "rule", "source_head", "source_reference", "site_classes")),
        parent=teacher.model_id,
        seen=teacher.metadata.seen.add("training", training.fingerprints, group_names(training)),
    )
    model = Classifier(module, metadata, str(runtime.device))
    found = extract_features(model, site, cached=False, progress=progress)
    classes, labels = np.unique(strata, return_inverse=True)
    model = model.derive(
        reference=FeatureStatistics.fit(found.features, labels, len(classes)),
        parent=teacher.model_id,
    )
    agreement = float(np.mean((strata_of(found) == strata)[held]))
    with output.writing() as staging:
        folder = RunFolder(staging)
        folder.start({"afield_version": __version__, "distilled": asdict(settings)})
        model.save(folder.model)
        folder.write_records(records)
        summary = {"classes": model.classes, "sources": model.sources, "holdout_accuracy": {}}
        folder.finish(
            summary
            | {"validation_accuracy": None, "distilled": {"agreement": agreement}}
            | {"seconds": round(time.monotonic() - began, 2)}
        )
    return Run.read(RunFolder(output.path))
