"""One run: check everything, train, save the model, and only then score the holdout."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from afield.data.catalogue import Catalogue
from afield.data.checks.screening import Screening, screen
from afield.data.loading.reader import CatalogueReader, Preprocessing
from afield.data.open import DataSource, absolute_location
from afield.data.splits.split import Split, split_data
from afield.inference.classifier import Classifier
from afield.inference.evaluation import Evaluation
from afield.inference.model_file import ModelMetadata, load_model, save_model
from afield.inference.scoring import answer
from afield.methods.contract import Method
from afield.metrics.calibration import calibration_error
from afield.progress import Progress
from afield.run_folder import RunFolder, locked
from afield.runs.build import assemble, check_batches
from afield.runs.calibrate import calibrate, embed
from afield.runs.command import repeating_command
from afield.runs.execution import augmentation_of, compiles, precision_of
from afield.runs.provenance import environment, input_digests
from afield.runs.result import Run
from afield.runs.resume import was_sized_for_gpu
from afield.runs.settings import Settings
from afield.runs.tensorboard import TensorBoardLog
from afield.runtime.devices import choose_device, repeatable, set_precision
from afield.runtime.distributed import Distributed, init_distributed
from afield.training.fast.compiling import compiled_blocks
from afield.training.feature_memory import FeatureMemory
from afield.training.history import DivergedError
from afield.training.loader import Loader
from afield.training.loop import Callbacks, Trainer, TrainerSettings
from afield.training.schedule import sized_for
from afield.version import __version__
from afield.views.findings import gather_findings
from afield.views.run_report import RunView, write_run_report

log = logging.getLogger(__name__)


@dataclass
class Job:
    """`module` is the user's own backbone, if there is one. `fellows` are its study's runs."""

    data: DataSource
    catalogue: Catalogue
    sources: list[str]
    holdout: list[str]
    settings: Settings
    folder: RunFolder
    module: nn.Module | None = None
    overwrite: bool = False
    show_progress: bool = True
    memory: FeatureMemory | None = None
    sibling_runs: Sequence[Path] = ()

    def run(self) -> Run:
        began, train = time.monotonic(), self.settings.train
        with init_distributed(choose_device(train.device)) as (distributed, device):
            progress = Progress(self.show_progress and distributed.is_main)
            if distributed.on_main(lambda: self.folder.is_finished) and not self.overwrite:
                distributed.on_main(self._require_same)
                progress.say(f"{self.folder.path} is finished already.")
            else:
                with repeatable(device, train.exact, train.threads):
                    self._train(distributed, device, progress, began)
            return distributed.on_main(lambda: Run.read(self.folder))

    @cached_property
    def screening(self) -> Screening:
        return screen(self.catalogue, self.settings.data, [*self.sources, *self.holdout])

    def _require_same(self) -> None:
        inputs = input_digests(self.settings, self.module)
        self.folder.require_same(self.settings, self.screening.fingerprints, inputs)

    def _train(
        self, distributed: Distributed, device: torch.device, progress: Progress, began: float
    ) -> None:
        for_gpu, folder = distributed.on_main(lambda: self._is_sized_for_gpu(device)), self.folder
        place = augmentation_of(self.settings, device)
        settings = replace(
            self.settings,
            train=sized_for(self.settings.train, for_gpu),
            augment=replace(self.settings.augment, place=place),
        )
        check_batches(settings, len(self.sources), distributed.size)
        board = TensorBoardLog(folder.tensorboard) if settings.train.tensorboard else None
        assembly = assemble(settings, self.module)

        # Up to here no image has been read.
        catalogue = self.screening.catalogue
        for problem in self.screening.problems if distributed.is_main else ():
            log.warning("%s", problem.message)
        split = split_data(
            self.screening, self.sources, self.holdout, settings.data, settings.train.seed
        )
        if settings.domains.in_domain_test:
            split = _with_in_domain_test(split)
        card = ModelMetadata(
            catalogue.classes_of(self.sources), tuple(self.sources), settings.data.intensity
        )
        method = assembly.method(card.classes, card.sources).to(device)
        precision = precision_of(settings, method, device)
        set_precision(method, precision)
        spec = method.backbone.spec
        preprocessing = Preprocessing(spec.image_size, card.intensity)
        reader = CatalogueReader(
            catalogue, preprocessing, settings.data.max_unreadable, settings.data.cache_gb
        )
        labels = catalogue.labels_for(card.classes)
        loader = Loader(reader, labels, spec, device, settings.train.workers, distributed)
        regimen = TrainerSettings(
            **{field.name: getattr(settings, field.name) for field in fields(TrainerSettings)}
        )
        trainer = Trainer(
            method, loader, split.train, split.validation, regimen, folder.checkpoint, progress
        )
        trainer.began = began
        self._remember_features(trainer)
        derived = {
            "backbone": spec.name,
            "pretraining": spec.pretraining,
            "image_size": spec.image_size,
            "method": settings.method_name,
            "stylize": assembly.stylization,
            "averaging": settings.average.kind,
            "steps": trainer.schedule.steps,
            "eval_every": trainer.schedule.eval_every,
            "batch_size": settings.train.batch_size,
            "sized_for_gpu": for_gpu,
        }
        compiled = compiles(settings, method, device, trainer.schedule.steps)
        found = environment(
            device, precision, distributed.size, compiled=compiled, augmentation=place
        )
        config = self._config(derived, split, found)

        def recorded(records: list[dict[str, Any]]) -> None:
            distributed.on_main(lambda: folder.write_records(records))
            if board and distributed.is_main:
                board.write(records)

        with ExitStack() as held:
            if not distributed.on_main(lambda: self._claim(held, config)):
                return
            progress.say(_announcement(derived, split, device, precision))
            tracked = split if settings.train.track_holdout else None
            callbacks = Callbacks(
                lambda: _holdout_figures(method, loader, tracked, progress), recorded
            )
            try:
                with compiled_blocks(method) if compiled else nullcontext():
                    step, validation = trainer.run(callbacks)
            except DivergedError as error:
                raise self._salvage(trainer, card, error) from error
            chosen = {
                "validation_accuracy": validation.accuracy,
                "source_accuracy": validation.accuracies,
                "selected_step": step,
                "kept_share": trainer.kept_share,
            }
            self._conclude(trainer, card, split, config, chosen)

    def _is_sized_for_gpu(self, device: torch.device) -> bool:
        """A run or a study that moves to another device keeps its batches and length."""
        own = [] if self.overwrite else [self.folder.path]
        before = was_sized_for_gpu([*own, *self.sibling_runs])
        return device.type == "cuda" if before is None else before

    def _remember_features(self, trainer: Trainer) -> None:
        if not trainer.schedule.steps:
            self.memory = self.memory or FeatureMemory()
            trainer.loader.shelf = self.memory.shelf(
                trainer.method, trainer.loader.reader.catalogue
            )

    def _conclude(
        self,
        trainer: Trainer,
        card: ModelMetadata,
        split: Split,
        config: dict[str, Any],
        chosen: dict[str, Any],
    ) -> None:
        """Calibrate and save the model, and only then read the held-out images."""
        loader, progress, distributed, folder = (
            trainer.loader,
            trainer.progress,
            trainer.distributed,
            self.folder,
        )
        set_precision(trainer.method, "float32")
        self._remember_features(trainer)
        loader.reader.stop_keeping()
        card, sources = calibrate(trainer.method, card, loader, split, progress)
        distributed.on_main(lambda: save_model(folder.model, trainer.method, card))

        # The saved file is what gets scored, so `evaluate` and `predict` must agree.
        saved = load_model(folder.model, self.module, self.settings.method_class)
        model, title = Classifier(*saved, str(loader.device)), "Scoring the held-out images"
        holdout = answer(
            model.module, loader, split.test, progress, title, None, card.temperature, embed
        )
        scores = Evaluation.of(holdout, loader.reader.catalogue, card.classes)
        reserved = split.reserved if self.settings.train.track_holdout else {}
        reserved_accuracy = _accuracies(model.module, loader, reserved, progress)
        unreadable = set().union(*distributed.gather(loader.reader.unreadable))
        unreadable |= {self.screening.listed.name(i) for i in self.screening.unreadable}

        def finish() -> None:
            findings = gather_findings(model, loader.reader, sources, holdout)
            source_bins = findings.reliability.get("sources")
            summary = {
                "classes": list(card.classes),
                "sources": self.sources,
                **chosen,
                **{f"holdout_{name}": value for name, value in scores.to_json().items()},
                "reserved_accuracy": reserved_accuracy,
                "temperature": card.temperature,
                "source_calibration_error": source_bins and calibration_error(source_bins),
                **config["derived"],
                "unreadable": sorted(unreadable),
                "problems": [asdict(problem) for problem in self.screening.problems],
                "seconds": round(time.monotonic() - trainer.began, 2),
            }
            findings.write(folder.findings)
            view = RunView(summary, config, trainer.history.records, findings)
            write_run_report(folder.report, view)
            folder.finish(summary)

        distributed.on_main(finish)

    def _config(
        self, derived: dict[str, Any], split: Split, found: dict[str, Any]
    ) -> dict[str, Any]:
        parts = {"train": split.train, "validation": split.validation, "test": split.test}
        location = None if isinstance(self.data, Mapping) else os.fspath(self.data)
        again = f"{self.folder.path.resolve().name}-again"
        return {
            "afield_version": __version__,
            "command": repeating_command("train", self.data, self.settings, "--out", again),
            "recipe": self.settings.recipe,
            "edition": self.settings.edition,
            "settings": self.settings.to_json(),
            "derived": derived,
            "environment": found,
            "inputs": input_digests(self.settings, self.module),
            "data": {
                "location": location,
                "absolute_location": location and absolute_location(location),
                "domains": list(self.catalogue.domains),
                "sources": self.sources,
                "holdout": self.holdout,
                "images": {name: _sizes(part) for name, part in parts.items()},
                "fingerprints": self.screening.fingerprints,
            },
        }

    def _claim(self, held: ExitStack, config: dict[str, Any]) -> bool:
        """Take the folder. False if another process finished this very run meanwhile."""
        held.enter_context(locked(self.folder.path))
        self.folder.claim(config, self.settings, self.overwrite)
        first = self.folder.read_config().get("environment", {})
        for name, now in config["environment"].items():
            if first.get(name, now) != now:
                log.warning(
                    f"The run began with {name} {first[name]} and goes on with {now}, so its last "
                    "digits may differ from an unbroken run's."
                )
        return not self.folder.is_finished

    def _salvage(
        self, trainer: Trainer, card: ModelMetadata, error: DivergedError
    ) -> DivergedError:
        kept = ""
        if self.folder.checkpoint.exists():
            step = trainer.fall_back()
            trainer.distributed.on_main(lambda: save_model(self.folder.model, trainer.method, card))
            kept = f" The last good weights, of step {step}, are kept in {self.folder.model}."
        half = trainer.method.backbone.autocast_dtype == torch.float16
        cure = "train.precision=float32" if half else "optim.clip=1"
        return DivergedError(
            f"{error} A non-finite value cannot be trained on, so the run has stopped.{kept} "
            f"Try a learning rate below {self.settings.optim.lr:g} (--set optim.lr=...) or "
            f"--set {cure}, in another --out or with --overwrite."
        )


def _holdout_figures(
    method: Method, loader: Loader, split: Split | None, progress: Progress
) -> dict[str, Any]:
    if split is None:
        return {}
    return {
        "holdout_accuracy": _accuracies(method, loader, split.test, progress),
        "reserved_accuracy": _accuracies(method, loader, split.reserved, progress),
    }


def _accuracies(
    method: Method, loader: Loader, parts: Mapping[str, Any], progress: Progress
) -> dict[str, float]:
    answers = answer(method, loader, parts, progress, "Tracking the held-out images")
    return {domain: each.accuracy for domain, each in answers.items()}


def _with_in_domain_test(split: Split) -> Split:
    """Indices run class by class, so every other one makes two like halves."""
    return replace(
        split,
        validation={domain: indices[::2] for domain, indices in split.validation.items()},
        test=split.test | {domain: indices[1::2] for domain, indices in split.validation.items()},
    )


def _sizes(part: Mapping[str, Any]) -> dict[str, int]:
    return {domain: len(indices) for domain, indices in part.items()}


def _announcement(
    derived: Mapping[str, Any], split: Split, device: torch.device, precision: str
) -> str:
    images = sum(_sizes(split.train).values())
    return (
        "Training {backbone} at {image_size} pixels with method {method} and stylization "
        "{stylize}: {steps:,} steps".format_map(derived)
        + f" on {images:,} images from {len(split.train)} source(s), on {device} in {precision}."
    )
