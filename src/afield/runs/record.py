"""What a run writes: config.json when it starts; its report and warnings at the end."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from afield.data.open import absolute_location, location_of
from afield.errors import AfieldError, listing
from afield.evaluation.result import Evaluation
from afield.inference.backends.torch import Classifier
from afield.metrics.calibration import binned_error
from afield.metrics.predictions import Predictions
from afield.runs.command import repeating_command
from afield.runs.findings import gather_findings
from afield.runs.fit import Fitted
from afield.runs.inputs import RunInputs
from afield.runs.prepare import Prepared, PreparedData
from afield.runs.provenance import environment, input_digests
from afield.runs.resume import require_same
from afield.runs.settings import Settings
from afield.storage.outputs import OutputFolder
from afield.storage.run_folder import FOLDS_NAME, RunFolder, locked
from afield.version import __version__
from afield.views.run_report import RunView, write_run_report
from afield.views.warnings import FIELDS, VALIDATION, chance_warnings

log = logging.getLogger(__name__)
# Guessing has a cross-entropy of ln(classes). No sound model comes near this many times as much.
_DIVERGED_LOSS = 20


@dataclass(frozen=True)
class Scores:
    """The saved model's results on the held-out domains, and the files that could not be read."""

    holdout: dict[str, Predictions]
    reserved_accuracy: dict[str, float]
    unreadable: set[str]
    unscored: dict[str, int] = field(default_factory=dict)  # Unreadable images, by domain.


def describe(
    inputs: RunInputs, settings: Settings, prepared: Prepared, folder: RunFolder
) -> dict[str, Any]:
    """The contents of config.json. `settings` are as resolved, before any choice from the data."""
    split, spec, runtime = prepared.split, prepared.method.backbone.spec, prepared.loader.runtime
    parts = {"train": split.train, "validation": split.validation, "test": split.test}
    location = location_of(inputs.data)
    backbone = prepared.method.backbone.parameters()
    again = f"{folder.path.resolve().name}-again"
    requested, used = settings.result_affecting(), prepared.settings.result_affecting()
    return {
        "afield_version": __version__,
        "command": repeating_command("train", inputs.data, settings, "--out", again),
        "recipe": settings.recipe,
        "release": __version__,
        "given": sorted(settings.given),
        "settings": prepared.settings.to_json(),
        "before_choices": {key: x for key, x in requested.items() if x != used[key]},
        "backbone": {"spec": asdict(spec), "trainable": prepared.method.backbone.trainable},
        "derived": {
            "backbone": spec.name,
            "pretraining": spec.pretraining,
            "image_size": spec.image_size,
            "tile": prepared.settings.tiles.size,
            "method": settings.method_name,
            "stylize": prepared.stylization,
            "averaging": settings.average.kind,
            "steps": prepared.schedule.steps,
            "eval_every": prepared.schedule.eval_every,
            "batch_size": prepared.settings.train.batch_size,
            "tuned_parameters": sum(each.numel() for each in backbone if each.requires_grad),
            "ignored_settings": prepared.ignored,
        },
        "environment": environment(runtime.device, prepared.precision, runtime.distributed.size),
        "inputs": input_digests(settings, inputs.module),
        "data": {
            "location": location,
            "absolute_location": location and absolute_location(location),
            "domains": list(inputs.catalogue.domains),
            "sources": list(split.train),
            "holdout": list(split.reserved),
            "images": {
                name: {domain: len(indices) for domain, indices in part.items()}
                for name, part in parts.items()
            },
            "fingerprints": prepared.screening.fingerprints,
        },
    }


@contextmanager
def claimed(
    folder: RunFolder,
    config: dict[str, Any],
    settings: Settings,
    prepared: Prepared,
    overwrite: bool,
) -> Iterator[bool]:
    """Lock the folder, and start or resume the run. False if another process has finished it."""

    def claim() -> bool:
        held.enter_context(locked(folder.path))
        if folder.config.exists() and not overwrite:
            require_same(folder, settings, config["data"]["fingerprints"], config["inputs"])
            folder.remove_partial_files()
        else:
            OutputFolder.for_run(folder.path, overwrite=overwrite).clear()
            folder.remove_partial_files()
            folder.start(config)
        if gone := config["derived"].get("removed_stages"):
            log.warning(f"The run continues without {listing(gone)}, which this release lacks.")
        first = folder.read_config().get("environment", {})
        for name, now in config["environment"].items():
            if first.get(name, now) != now:
                log.warning(
                    f"The run began with {name} {first[name]} and goes on with {now}, so its last "
                    "digits may differ from an unbroken run's."
                )
        return not folder.is_finished

    with ExitStack() as held:
        on_main = prepared.loader.runtime.distributed.on_main
        yield (unfinished := on_main(claim))
        if unfinished:
            on_main(lambda: OutputFolder.for_run(folder.path, overwrite=True).record())


def report(
    folder: RunFolder,
    config: dict[str, Any],
    prepared: PreparedData,
    fitted: Fitted,
    model: Classifier,
    validation: dict[str, Predictions],
    scores: Scores,
    began: float,
    advice: str,
) -> None:
    """Write findings.json, report.html and, last, summary.json. `advice` is for a divergence."""
    reader = prepared.loader.reader
    # What a fold holds out, the final model of its cross-validation trains on.
    pictures = folder.path.parent.name != FOLDS_NAME
    findings = gather_findings(model, reader, validation, scores.holdout, pictures)
    domains = list({**prepared.split.train, **scores.holdout})
    fingerprints = prepared.screening.image_fingerprints(domains, prepared.metadata.intensity)

    def evaluated(parts: dict[str, Predictions]) -> dict[str, Any]:
        own = {name: fingerprints[each.indices] for name, each in parts.items()}
        return Evaluation.of(parts, reader.catalogue, model.classes, fingerprints=own).to_json()

    holdout = evaluated(scores.holdout)
    pooled = {VALIDATION: Predictions.join(validation.values())} if validation else {}
    validated = evaluated(pooled)
    source_bins, limits = findings.reliability.get("sources"), model.metadata.thresholds
    summary = {
        "model_id": model.model_id,
        "classes": model.classes,
        "sources": model.sources,
        "validation_accuracy": fitted.validation.accuracy,
        "source_accuracy": fitted.validation.accuracies,
        "validation_scores": {name: validated[name] for name in FIELDS if name in validated},
        "selected_step": fitted.step,
        **{f"holdout_{name}": value for name, value in holdout.items()},
        "holdout_unscored": scores.unscored,
        "training_warnings": training_warnings(fitted.records, validation, model.classes, advice),
        "reserved_accuracy": scores.reserved_accuracy,
        "temperature": model.temperature,
        **({"thresholds": dict(zip(model.classes, limits, strict=True))} if limits else {}),
        **({"tile_pooling": pooling.to_json()} if (pooling := model.metadata.pooling) else {}),
        "source_calibration_error": source_bins and binned_error(source_bins),
        **config["derived"],
        "release": __version__,
        "unreadable": sorted(scores.unreadable),
        "problems": [asdict(problem) for problem in prepared.screening.problems],
        "seconds": round(time.monotonic() - began + fitted.earlier_seconds, 2),
    }
    summary["at_chance"] = list(chance_warnings(summary))
    findings.write(folder.findings)
    write_run_report(folder.report, RunView(summary, config, fitted.records, findings))
    folder.finish(summary)


def training_warnings(
    records: Sequence[Mapping[str, Any]],
    validation: Mapping[str, Predictions],
    classes: Sequence[str],
    advice: str,
) -> list[str]:
    """Warnings that training diverged, or that the model predicts one class for every image."""
    found, limit = [], _DIVERGED_LOSS * math.log(max(len(classes), 2))
    if blown := next((each for each in records if (each["validation_loss"] or 0) > limit), None):
        found.append(
            f"Training diverged: the validation loss was {blown['validation_loss']:.3g} at step "
            f"{blown['step']:,}. {advice}"
        )
    if validation:
        joined = Predictions.join(validation.values())
        predicted = np.unique(joined.predicted)
        if joined.present is None and len(predicted) == 1 < len(np.unique(joined.labels)):
            found.append(
                f"The model calls all {len(joined.labels):,} source validation images "
                f"'{classes[predicted[0]]}': training collapsed, or was too short."
            )
    return found


def unscored_images(
    wanted: Mapping[str, np.ndarray], scored: Mapping[str, Predictions]
) -> dict[str, int]:
    """By held-out domain, how many images could not be read. Over half of one is an error."""
    counts = {
        domain: len(indices) - (len(scored[domain].labels) if domain in scored else 0)
        for domain, indices in wanted.items()
    }
    if lost := [domain for domain, count in counts.items() if 2 * count > len(wanted[domain])]:
        parts = (f"{counts[name]:,} of the {len(wanted[name]):,} of '{name}'" for name in lost)
        raise AfieldError(
            f"Held-out images can no longer be read: {listing(parts)}. "
            "Put them back and give the same command again: the training is kept."
        )
    return {domain: count for domain, count in counts.items() if count}
