"""`afield.adapt`: a copy of a run's model, adjusted to unlabelled images of a new domain."""

import logging
import os
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from afield.errors import AfieldError
from afield.files import PathLike
from afield.inference.classifier import Classifier, load
from afield.inference.model_file import find_model_file, save_model
from afield.inference.prediction import expand_images
from afield.inference.shift import MOST_IMAGES, Shift, estimate_shift
from afield.methods.contract import Method
from afield.progress import Progress
from afield.run_folder import RunFolder, locked
from afield.runs.result import Run
from afield.seeds import stream
from afield.version import __version__
from afield.views.run_report import write_adapted_report

log = logging.getLogger(__name__)


def adapt(
    run: PathLike,
    images: Any,
    out: PathLike,
    *,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Remove the shift between the images' features and the sources'. No label is read.

    Only the head's bias changes. `out` is a run like any other, and `run` stays as it is.

    Args:
        images: What `predict` takes. Of more than 2,000, that many are drawn.
        overwrite: Replace the run in `out`.
        options: Those of `afield.load`.
    """
    began, source, folder = time.monotonic(), RunFolder(find_model_file(run).parent), RunFolder(out)
    _require_free(folder, source, overwrite)
    model = load(run, **options)
    require_adaptable(type(model.module))
    if model.card.logit_shift:  # Each adaptation starts afresh.
        _move_bias(model, np.array(model.card.logit_shift))

    listed = list(expand_images(images))
    drawn = [listed[i] for i in sorted(stream("adapt").permutation(len(listed))[:MOST_IMAGES])]
    features = []
    with Progress(progress).task("Reading the new domain", len(drawn)) as advance:
        for output in model.outputs(drawn, cached=True):
            features.append(output.features)
            advance(1)
    if not features:
        raise AfieldError("There is no readable image to adapt to. Check the paths.")
    shift = shift_of(model, np.stack(features))
    for warning in shift.warnings:
        log.warning("%s", warning)
    _move_bias(model, -shift.logits)

    about = {
        "run": os.fspath(run),
        "images": len(features),
        "changed": shift.changed,
        "class_mix": dict(zip(model.classes, shift.class_mix.tolist(), strict=True)),
        "warnings": shift.warnings,
    }
    spec = model.module.backbone.spec
    summary = {
        "classes": model.classes,
        "sources": model.sources,
        "validation_accuracy": None,  # What the original scored is not this model's.
        "holdout_accuracy": {},
        "backbone": spec.name,
        "pretraining": spec.pretraining,
        "image_size": spec.image_size,
        "adapted": about,
        "seconds": round(time.monotonic() - began, 2),
    }
    config, records = {}, []
    with suppress(AfieldError):  # A model file may stand alone.
        config, records = source.read_config(), source.read_records()
    card = replace(model.card, logit_shift=tuple(shift.logits.tolist()))
    with locked(folder.path):
        _require_free(folder, source, overwrite)
        folder.start(config | {"afield_version": __version__, "adapted": about})
        save_model(folder.model, model.module, card)
        folder.write_records(records)
        write_adapted_report(folder.report, summary)
        folder.finish(summary)
    return Run.read(folder)


def require_adaptable(method: type[Method]) -> None:
    name = method.__name__
    if method.depends_on_batch:
        raise AfieldError(f"{name} adapts to each batch by itself, so `adapt` does not apply.")
    if not method.ends_in_head():
        raise AfieldError(f"`adapt` moves the head's bias, and {name} predicts in its own way.")


def shift_of(model: Classifier, features: np.ndarray) -> Shift:
    head, reference = model.module.head, model.card.reference
    if type(head) is not torch.nn.Linear or head.bias is None:
        raise AfieldError("`adapt` moves the bias of a linear head, and this model has its own.")
    if reference is None:
        raise AfieldError("This model's run did not finish, so it knows nothing of its sources.")
    weight, bias = (each.detach().cpu().numpy() for each in (head.weight, head.bias))
    return estimate_shift(features, reference.features, weight, bias, model.classes)


@torch.no_grad()
def _move_bias(model: Classifier, change: np.ndarray) -> None:
    model.module.head.bias.add_(torch.from_numpy(change).to(model.module.head.bias))


def _require_free(folder: RunFolder, source: RunFolder, overwrite: bool) -> None:
    if folder.path.resolve() == source.path.resolve():
        raise AfieldError(f"{folder.path} is the run itself, which stays. Choose another --out.")
    if folder.config.exists() and not overwrite:
        config = folder.read_config()
        if folder.is_finished or "adapted" not in config:
            raise AfieldError(
                f"{folder.path} holds a run. Choose another --out, or pass --overwrite."
            )
