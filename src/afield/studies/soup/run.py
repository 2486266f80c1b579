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
from afield.runs import pipeline
from afield.runs.fit import Fitted
from afield.runs.inputs import RunInputs
from afield.runs.prepare import Prepared, prepare, start_runtime
from afield.runs.record import report
from afield.runs.result import Run
from afield.runs.settings import Settings, resolve_settings
from afield.runs.source_statistics import calibrate
from afield.storage.run_folder import RunFolder, folder_kind, locked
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
    """Average the weights of runs that share a start. `out` is scored like any other run.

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
    began, folder = time.monotonic(), RunFolder(out)
    runs = [runs] if isinstance(runs, str | os.PathLike) else runs
    found = find_ingredients(runs, [holdout] if isinstance(holdout, str) else holdout or (), seed)
    _require_free(folder, found, overwrite)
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

    inputs, settings = _open_data(found[0], data, device)
    with start_runtime(settings.train, progress) as runtime:
        prepared = prepare(inputs, settings, runtime, trained=model)
        if prepared.screening.fingerprints != found[0].config["data"]["fingerprints"]:
            raise AfieldError("The data has changed since the runs. Name theirs with --data.")
        prepared = replace(prepared, settings=replace(settings, method_class=type(model)))
        kept, validation = _average(prepared, found, weights_of, greedy)
        config = _config(found, kept, greedy)
        step, history = config["derived"]["steps"], History()
        history.record(step, validation, {})
        fitted = Fitted(model, step, validation, None, history.records, earlier_seconds=0.0)
        metadata, validated = calibrate(prepared, fitted)
        with locked(folder.path):
            _require_free(folder, found, overwrite)
            folder.start(config, overwrite)
            folder.write_records(history.records)
            saved = pipeline.save(replace(inputs, module=backbone), prepared, metadata, folder)
            scores = pipeline.evaluate(prepared, saved)
            report(folder, config, prepared, fitted, saved, validated, scores, began)
    return Run.read(folder)


def _average(
    prepared: Prepared,
    ingredients: Sequence[Ingredient],
    weights_of: Callable[[Ingredient], Tensors],
    greedy: bool,
) -> tuple[list[Ingredient], Validation]:
    """Give the prepared method the mean weights. Return the runs in it, and its validation."""
    model, mean, kept, best = prepared.method, RunningMean(), [], None
    for run in ingredients:
        trial = replace(mean, mean=snapshot(mean.mean))
        trial.add(weights_of(run))
        if greedy:
            model.load_state_dict(trial.mean)
            validation = _validate(prepared)
            # Equal accuracies summed in another order must still tie.
            if best and (validation.accuracy or 0) < (best.accuracy or 0) - 1e-12:
                continue
            best = validation
        mean = trial
        kept.append(run)
    model.load_state_dict(mean.mean)
    return kept, best or _validate(prepared)


def _validate(run: Prepared) -> Validation:
    return validate(run.method, run.loader, run.split.validation, run.settings.augment, True)


def _open_data(
    run: Ingredient, data: DataSource | None, device: str | None
) -> tuple[RunInputs, Settings]:
    """The inputs and settings that split the data as the run did."""
    if data is None and (data := run.config["data"]["absolute_location"]) is None:
        raise AfieldError("The runs were given their data in memory. Pass it again as --data.")
    values = {key: value for key, value in run.settings.items() if key.startswith(_OF_THE_DATA)}
    flags = {"recipe": "domainbed", "steps": 0, "device": device}
    settings = resolve_settings(flags, None, values | {"train.precision": "float32"})
    return RunInputs.open(data, settings.data), replace(settings, stored=run.config)


def _layout(model: Method) -> tuple[type, dict[str, Any]]:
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


def _require_free(folder: RunFolder, ingredients: Sequence[Ingredient], overwrite: bool) -> None:
    if folder.path.resolve() in {each.folder.path.resolve() for each in ingredients}:
        raise AfieldError(f"{folder.path} is one of the runs, which stay. Choose another --out.")
    if (kind := folder_kind(folder.path)) not in (None, "run"):
        raise AfieldError(f"{folder.path} holds a {kind}. Choose another --out.")
    if kind and not overwrite and (folder.is_finished or "soup" not in folder.read_config()):
        raise AfieldError(f"{folder.path} holds a run. Choose another --out, or pass --overwrite.")
