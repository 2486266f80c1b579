"""`afield.soup`: DiWA (Ramé et al., 2022) and model soups (Wortsman et al., 2022)."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from afield.data.open import DataSource
from afield.errors import AfieldError
from afield.files import PathLike
from afield.inference.model_file import load_model
from afield.methods.contract import Method
from afield.models.classifier import ClassifierModule
from afield.runs.fit import Fitted
from afield.runs.inputs import RunInputs
from afield.runs.pipeline import finish
from afield.runs.prepare import PreparedData, prepare_data, start_runtime
from afield.runs.result import Run
from afield.runs.settings import resolve_settings
from afield.storage.outputs import OutputFolder
from afield.storage.run_folder import RunFolder
from afield.studies.soup.ingredients import Ingredient, find_ingredients, varied_settings
from afield.training.averaging import RunningMean, Tensors, snapshot
from afield.training.history import History
from afield.training.selection import Validation, validate
from afield.version import __version__

_OF_THE_DATA = ("data.", "domains.", "augment.", "train.seed", "train.track_holdout")


def soup(
    runs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    greedy: bool = False,
    holdout: str | Sequence[str] | None = None,
    seed: int | None = None,
    data: DataSource | None = None,
    device: str | None = None,
    backbone: nn.Module | None = None,
    method: str | type[Method] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Run:
    """Average the weights of runs that began with the same weights. `out` is a run too.

    Args:
        runs: Run folders, or a sweep. They must agree in data, domains, backbone and seed.
        greedy: Go by falling source validation accuracy, and keep a run only if the average's
            does not fall.
        holdout: Take only the runs that hold out these domains.
        seed: Take only the runs with this seed.
        data: The runs' data, if it has moved or was given in memory.
        backbone: The module again, if the runs trained your own.
        method: The method again, if it is your own and predicts in its own way.
    """
    began = time.monotonic()
    runs = [runs] if isinstance(runs, str | os.PathLike) else runs
    found = find_ingredients(runs, [holdout] if isinstance(holdout, str) else holdout or (), seed)
    read = [data, *(each.folder for each in found)]
    output = OutputFolder.for_run(out, inputs=read, overwrite=overwrite)
    if greedy:
        if found[0].validation_accuracy is None:
            raise AfieldError("--greedy chooses on source validation, and these runs kept none.")
        found.sort(key=lambda each: -(each.validation_accuracy or 0))
    model, _ = load_model(found[0].folder.path, backbone, method)

    def weights_of(run: Ingredient) -> Tensors:
        other, _ = load_model(run.folder.path, backbone, method)
        if _layout(other) != _layout(model):
            raise AfieldError(
                f"The models of {found[0].folder.path} and {run.folder.path} have other layers, "
                "because of their methods, so they cannot be averaged. Leave one kind out."
            )
        return other.state_dict()

    if data is None and (data := found[0].config["data"]["absolute_location"]) is None:
        raise AfieldError("The runs were given their data in memory. Pass it again as --data.")
    values = {key: x for key, x in found[0].settings.items() if key.startswith(_OF_THE_DATA)}
    settings = resolve_settings({"device": device, "method": method}).with_values(values)
    settings = replace(settings, stored=found[0].config)
    inputs = RunInputs.open(data, settings.data, backbone)
    with start_runtime(settings.train, progress) as runtime:
        prepared = prepare_data(inputs, settings, runtime, model.backbone.spec.image_size)
        if prepared.screening.fingerprints != found[0].config["data"]["fingerprints"]:
            raise AfieldError("The data has changed since the runs. Name theirs with --data.")
        kept, validation = _average(model.to(runtime.device), prepared, found, weights_of, greedy)
        config = _config(found, kept, greedy)
        step, history = config["derived"]["steps"], History()
        history.record(step, validation, {})
        fitted = Fitted(model, step, validation, history.records, earlier_seconds=0.0)
        with output.writing() as staging:
            folder = RunFolder(staging)
            folder.start(config)
            folder.write_records(history.records)
            finish(inputs, prepared, fitted, folder, config, began)
    return Run.read(RunFolder(output.path))


def _average(
    model: ClassifierModule,
    prepared: PreparedData,
    ingredients: Sequence[Ingredient],
    weights_of: Callable[[Ingredient], Tensors],
    greedy: bool,
) -> tuple[list[Ingredient], Validation]:
    """Give `model` the mean weights. Return the runs in it, and its validation."""
    parts, augment = prepared.split.validation, prepared.settings.augment
    mean, kept, best = RunningMean(), [], None
    for run in ingredients:
        trial = replace(mean, mean=snapshot(mean.mean))
        trial.add(weights_of(run))
        if greedy:
            model.load_state_dict(trial.mean)
            validation = validate(model, prepared.loader, parts, augment, cached=True)
            # Equal accuracies summed in another order must still tie.
            if best and (validation.accuracy or 0) < (best.accuracy or 0) - 1e-12:
                continue
            best = validation
        mean = trial
        kept.append(run)
    model.load_state_dict(mean.mean)
    return kept, best or validate(model, prepared.loader, parts, augment, cached=True)


def _layout(model: ClassifierModule) -> tuple[type, dict[str, Any]]:
    return type(model), {name: tensor.shape for name, tensor in model.state_dict().items()}


def _config(found: list[Ingredient], kept: list[Ingredient], greedy: bool) -> dict[str, Any]:
    """The first run's. Of the settings that are `varied`, its values do not describe the soup."""
    about = {
        "kind": "greedy" if greedy else "uniform",
        "varied": varied_settings(found),
        "runs": [
            {
                "path": os.fspath(each.folder.path),
                "validation_accuracy": each.validation_accuracy,
                "kept": each in kept,
            }
            for each in found
        ],
    }
    config = {key: value for key, value in found[0].config.items() if key != "format_version"}
    derived = config["derived"] | {"soup": about}
    return config | {
        "afield_version": __version__,
        "command": None,
        "release": __version__,
        "derived": derived,
        "soup": about,
    }
