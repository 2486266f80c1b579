"""One run as its stages: prepare, choose, fit, calibrate, save, evaluate, report."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from afield.errors import AfieldError, listing
from afield.inference.backends.torch import Classifier
from afield.inference.model_file import load_model, save_model
from afield.inference.scoring import predict_split
from afield.metrics.predictions import Predictions, accuracy
from afield.runs.choose import choose
from afield.runs.detector import fit_detector, prepare_detector
from afield.runs.effects import describe_tuning, lower_rate_advice
from afield.runs.findings import embed
from afield.runs.fit import Fitted, Records, fit
from afield.runs.inputs import RunInputs, choose_domains, good_class
from afield.runs.prepare import Prepared, PreparedData, prepare, start_runtime
from afield.runs.provenance import input_digests
from afield.runs.record import Scores, claimed, describe, report, unscored_images
from afield.runs.result import Run
from afield.runs.resume import as_begun, first_config, require_same, with_stored
from afield.runs.settings import Settings
from afield.runs.source_statistics import calibrate
from afield.runs.stored_groups import ignored_groups, with_stored_groups
from afield.runs.tensorboard import TensorBoardLog
from afield.runs.tile_trial import try_tiles
from afield.runs.tiled import check_tiles, fit_tiled, predict_tiled
from afield.storage.run_folder import RunFolder, damaged, folder_kind
from afield.training.history import CollapsedError, DivergedError

log = logging.getLogger(__name__)


def run_pipeline(
    inputs: RunInputs,
    settings: Settings,
    folder: RunFolder,
    *,
    overwrite: bool = False,
    progress: bool = True,
) -> Run:
    """Start, resume or read the run in `folder`."""
    began = time.monotonic()
    if (kind := folder_kind(folder.path)) not in (None, "run") and not folder.config.exists():
        raise AfieldError(f"{folder.path} holds a {kind}. Choose another --out.")
    with start_runtime(settings.train, progress) as runtime:
        on_main = runtime.distributed.on_main
        stored = None if overwrite else on_main(lambda: first_config([folder.path]))
        settings = with_stored(settings, stored)
        today, inputs = inputs, with_stored_groups(inputs, settings.data, stored, progress)
        for warning in ignored_groups(folder.path, today, inputs):
            log.warning("%s", warning)
        if not overwrite and on_main(lambda: _is_finished(inputs, settings, folder, progress)):
            runtime.progress.say(f"{folder.path} is finished already.")
            return on_main(lambda: Run.read(folder))
        board = TensorBoardLog(folder.tensorboard) if settings.train.tensorboard else None

        def write_records(records: Records) -> None:
            on_main(lambda: folder.write_records(records))
            if board and runtime.distributed.is_main:
                board.write(records)

        sources, _ = choose_domains(inputs.catalogue, settings.domains)
        detects = good_class(inputs.catalogue, sources) is not None
        prepare_run = prepare_detector if detects else prepare
        if stored:
            require_same(folder, settings, None, input_digests(settings, inputs.module))
            prepared = prepare_run(inputs, as_begun(settings, stored), runtime)
            config = describe(inputs, settings, prepared, folder)
            config |= {key: stored[key] for key in ("command", "before_choices") if key in stored}
            config["derived"]["choices"] = stored["derived"].get("choices", [])
            config["derived"]["removed_stages"] = stored.get("removed_stages", [])
        else:
            prepared = prepare_run(inputs, settings, runtime)
            measured_levels = prepared.metadata.intensity != settings.data.intensity
            prepared, tried = try_tiles(inputs, settings, prepared, detects)
            prepared, choices = choose(prepared, measured_levels)
            config = describe(inputs, settings, prepared, folder)
            config["derived"]["choices"] = tried + choices
        config["derived"]["anomaly_detector"] = detects
        if (tiled := prepared.settings.tiles.size) and not detects:
            check_tiles(prepared)
        with claimed(folder, config, settings, prepared, overwrite) as unfinished:
            if unfinished:
                if prepared.schedule.steps:
                    runtime.progress.say(describe_tuning(prepared.settings, prepared.method))
                try:
                    if detects:
                        fitted = fit_detector(prepared, write_records)
                    elif tiled:
                        fitted = fit_tiled(inputs, prepared, write_records)
                    else:
                        fitted = fit(prepared, folder.checkpoint, write_records, began)
                except DivergedError as error:
                    raise _with_advice(error, prepared, folder) from error
                advice = lower_rate_advice(prepared.settings, prepared.method)
                finish(inputs, prepared, fitted, folder, config, began, advice)
        return on_main(lambda: Run.read(folder))


def finish(
    inputs: RunInputs,
    prepared: PreparedData,
    fitted: Fitted,
    folder: RunFolder,
    config: dict[str, Any],
    began: float,
    advice: str = "",
) -> None:
    """The stages after training. The saved file is what gets scored, so `predict` must agree."""
    runtime = prepared.loader.runtime
    metadata, validation = fitted.metadata, fitted.predictions
    if metadata is None:
        metadata, validation = calibrate(prepared, fitted)
    runtime.distributed.on_main(lambda: save_model(folder.model, fitted.method, metadata))
    saved = load_model(folder.model, inputs.module, prepared.settings.method_class)
    model = Classifier(*saved, str(runtime.device))
    results = fitted, model, validation, evaluate(prepared, model)
    runtime.distributed.on_main(lambda: report(folder, config, prepared, *results, began, advice))


def evaluate(prepared: PreparedData, model: Classifier) -> Scores:
    """Score the held-out domains."""
    loader, split, screening = prepared.loader, prepared.split, prepared.screening

    def score(parts: Mapping[str, np.ndarray], title: str) -> dict[str, Predictions]:
        if model.metadata.pooling is None:
            found = predict_split(model.module, loader, parts, title, features=embed)
        else:
            found = predict_tiled(prepared, model, parts, title)
            found = {name: replace(x, features=embed(x.features)) for name, x in found.items()}
        return {name: each.under(model.target) for name, each in found.items()}

    holdout = score(split.test, "Scoring the held-out images")
    unscored = unscored_images(split.test, holdout)
    reserved = split.reserved if prepared.settings.train.track_holdout else {}
    tracked = score(reserved, "Tracking the held-out images")
    reserved_accuracy = {name: accuracy(each) for name, each in tracked.items()}
    unreadable = {screening.listed.name(index) for index in screening.unreadable}
    unreadable.update(*loader.runtime.distributed.gather(loader.reader.unreadable))
    if unreadable:  # A resumed run remembers images that were away only for a while.
        name = loader.reader.catalogue.name
        unreadable -= {name(int(index)) for each in holdout.values() for index in each.indices}
    return Scores(holdout, reserved_accuracy, unreadable, unscored)


def _is_finished(inputs: RunInputs, settings: Settings, folder: RunFolder, progress: bool) -> bool:
    """Whether `folder` holds this run, finished. Another finished run there is an error."""
    if not folder.is_finished:
        return False
    sources, holdout = choose_domains(inputs.catalogue, settings.domains)
    screening = inputs.screener.screen(settings.data, [*sources, *holdout], progress)
    require_same(folder, settings, screening.fingerprints, input_digests(settings, inputs.module))
    _require_whole(folder, inputs, settings)
    return True


def _require_whole(folder: RunFolder, inputs: RunInputs, settings: Settings) -> None:
    """Refuse a finished run that has lost a part of its results."""
    scored, wanted = (
        folder.read_summary()["holdout_accuracy"],
        folder.read_config()["data"]["images"],
    )
    if lacking := [name for name, count in wanted["test"].items() if count and name not in scored]:
        raise damaged(folder.summary, f"it has no score for {listing(lacking)}")
    if not folder.results.is_file() or not folder.read_records():
        raise damaged(folder.results, "it holds no records")
    if folder.model.exists():
        load_model(folder.model, inputs.module, settings.method_class)
    else:  # It may have been deleted to make room.
        log.warning(f"{folder.model} is gone. To train it again, pass --overwrite.")


def _with_advice(error: DivergedError, prepared: Prepared, folder: RunFolder) -> DivergedError:
    """The error of a diverged run with advice, once the last good weights are saved."""
    advice = lower_rate_advice(prepared.settings, prepared.method)
    again = "Use another --out, or --overwrite."
    if isinstance(error, CollapsedError):
        return DivergedError(
            f"{error} No model was saved. {advice} Or keep the linear probe alone, with --steps 0. "
            f"{again}"
        )
    kept = ""
    if (step := error.last_good_step) is not None:
        prepared.loader.runtime.distributed.on_main(
            lambda: save_model(folder.model, prepared.method, prepared.metadata)
        )
        kept = f" The last good weights, of step {step}, are kept in {folder.model}."
    setting = "train.precision=float32" if prepared.precision == "float16" else "optim.clip=1"
    return DivergedError(
        f"{error} A non-finite value cannot be trained on, so the run has stopped.{kept} "
        f"{advice} --set {setting} may also help. {again}"
    )
