"""`afield.soup`: DiWA (Ramé et al., 2022) and model soups (Wortsman et al., 2022)."""

import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from afield.data.names import name_key
from afield.data.open import DataSource
from afield.data.settings import DataSettings
from afield.errors import AfieldError, listing
from afield.files import PathLike
from afield.inference.model_file import load_model
from afield.methods.contract import Method
from afield.models.classifier import ClassifierModule
from afield.runs.fit import Fitted
from afield.runs.inputs import RunInputs
from afield.runs.pipeline import finish
from afield.runs.prepare import PreparedData, prepare_data, start_runtime
from afield.runs.result import Run
from afield.runs.settings import DEFAULTS, SECTIONS, requested_values, resolve_settings
from afield.runs.stored_groups import with_stored_groups
from afield.storage.outputs import OutputFolder
from afield.storage.run_folder import RunFolder, folder_kind, require_keys
from afield.training.averaging import RunningMean, Tensors, snapshot
from afield.training.history import History
from afield.training.selection import Validation, validate
from afield.version import __version__

_OF_THE_DATA = ("data.", "domains.", "augment.", "train.seed", "train.track_holdout")
_CONFIG_KEYS = ("settings", "derived.image_size", "data.fingerprints", "data.holdout")
# The seed decides both the first head and which images are kept for validation.
_OF_THE_START = (
    *("train.seed", "domains.in_domain_test", "model.pool", "head.fit", "head.images"),
    *("head.penalty", *(f"convtran.{field.name}" for field in fields(SECTIONS["convtran"]))),
    *(f"data.{field.name}" for field in fields(DataSettings) if field.metadata["affects_result"]),
)


@dataclass(frozen=True)
class Ingredient:
    """A finished run. `settings` are by their dotted keys."""

    folder: RunFolder
    config: dict[str, Any]
    settings: dict[str, Any]
    validation_accuracy: float | None

    @classmethod
    def read(cls, path: Path) -> "Ingredient":
        if not (folder := RunFolder(path)).is_finished:
            raise AfieldError(f"{path} is no finished run. Name runs' folders, or a sweep.")
        if "zero_shot" in (config := folder.read_config()):
            raise AfieldError(f"{path} is a zero-shot model, which has no trained weights.")
        if config.keys() & {"adapted", "calibrated", "distilled", "soup"}:
            raise AfieldError(f"{path} was made from another run. Name runs as they were trained.")
        require_keys(folder.config, config, _CONFIG_KEYS)
        if config["derived"].get("anomaly_detector"):
            raise AfieldError(f"{path} is an anomaly detector, which has no trained weights.")
        if config["derived"].get("tile"):
            raise AfieldError(f"{path} is a tiled model, which has no trained weights.")
        if not folder.model.is_file():
            raise AfieldError(f'The model of {path} was not kept. A sweep needs keep = "all".')
        settings = DEFAULTS | requested_values(config)
        return cls(folder, config, settings, folder.read_summary()["validation_accuracy"])

    def start(self) -> dict[str, Any]:
        """All that decides the first weights, and the images that training never saw."""
        derived, data, inputs = self.config["derived"], self.config["data"], self.config["inputs"]
        return {
            "the held-out domains": data["holdout"],
            "the sources": data["sources"],
            "the data": data["fingerprints"],
            **{f"the {key}": derived[key] for key in ("backbone", "pretraining", "image_size")},
            **{f"the {key}": inputs.get(key) for key in ("weights file", "module's layout")},
            **{key: self.settings[key] for key in _OF_THE_START},
        }


def find_ingredients(
    runs: Sequence[PathLike], holdout: Sequence[str], seed: int | None
) -> list[Ingredient]:
    """The runs, with each sweep standing for its finished ones. `holdout` and `seed` filter."""
    found: list[Ingredient] = []
    for path in (Path(run).expanduser() for run in runs):
        within = [each for each in sorted(path.glob("runs/*/")) if RunFolder(each).is_finished]
        found += map(Ingredient.read, within if folder_kind(path) == "sweep" else [path])
    wanted = set(map(name_key, holdout))
    found = [
        each
        for each in found
        if seed in (None, each.settings["train.seed"])
        and wanted in (set(), set(map(name_key, each.config["data"]["holdout"])))
    ]
    if len(found) < 2:
        which = " with that --holdout and --seed" if holdout or seed is not None else ""
        raise AfieldError(f"A soup needs two finished runs or more, and has {len(found)}{which}.")
    for other in found[1:]:
        if differing := _differing(found[0].start(), other.start()):
            raise AfieldError(
                f"{found[0].folder.path} and {other.folder.path} started differently: they differ "
                f"in {listing(differing, 4)}. Average runs of one seed that differ in how they "
                "trained, as in the learning rate. --holdout and --seed choose among a sweep's."
            )
    return found


def varied_settings(ingredients: Sequence[Ingredient]) -> list[str]:
    first = ingredients[0].settings
    return sorted({key for each in ingredients for key in _differing(first, each.settings)})


def _differing(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [k for k in first | second if json.dumps(first.get(k)) != json.dumps(second.get(k))]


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
    inputs = with_stored_groups(inputs, settings.data, settings.stored, progress)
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
