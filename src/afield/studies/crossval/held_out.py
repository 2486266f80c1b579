"""Scoring a fold's finished model again on its held-out images."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.loading.reader import CatalogueReader
from afield.data.splits.split import split_data
from afield.evaluation.robustness import MOST_IMAGES, corrupted_answers, robustness_table
from afield.inference.backends.torch import Classifier, load
from afield.inference.labelled import LabelledImages
from afield.inference.scoring import Loader
from afield.progress import Progress
from afield.runs.inputs import RunInputs
from afield.runs.result import Run
from afield.runs.settings import Settings
from afield.runtime.context import Runtime


@dataclass(frozen=True)
class Scorer:
    """Opens the folds of one cross-validation."""

    inputs: RunInputs
    settings: Settings
    progress: bool

    def open(
        self, run: Run, catalogue: Catalogue, parts: dict[str, np.ndarray]
    ) -> tuple[Classifier, LabelledImages]:
        """The run's model, and these parts of the catalogue."""
        settings, module = self.settings, self.inputs.module
        model = load(
            run, device=settings.train.device, backbone=module, method=settings.method_class
        )
        reader = CatalogueReader(catalogue, model.preprocessing, settings.data.max_unreadable)
        runtime = Runtime(model.device, Progress(self.progress))
        loader = Loader(reader, catalogue.labels_for(model.classes), runtime)
        return model, LabelledImages(loader, parts)

    def open_domains(self, run: Run) -> tuple[Classifier, LabelledImages]:
        """The run's model, and the domains that it held out."""
        data, holdout = self.settings.data, list(run.holdout_accuracy)
        screening = self.inputs.screener.screen(data, [*run.sources, *holdout])
        split = split_data(screening, run.sources, holdout, data, self.settings.train.seed)
        return self.open(run, screening.catalogue, split.test)

    def robustness(self, runs: list[Run]) -> dict[str, Any] | None:
        """Of the runs' held-out domains together. Folds may differ in their classes."""
        parts, each = [], MOST_IMAGES // len(runs) + 1
        for model, images in map(self.open_domains, runs):
            ids = images.catalogue.label_ids[images.indices]
            shared = np.full(len(model.classes) + 1, -1)  # The last is for classes that it lacks.
            shared[images.loader.labels[images.indices]] = ids
            parts.append(shared[corrupted_answers(model, images.loader, images.indices, each)])
        return robustness_table(parts)
