"""Scoring a fold's finished model again on its held-out images."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.splits.split import split_data
from afield.evaluation.robustness import MOST_IMAGES, predict_corrupted, robustness_table
from afield.inference.image_set import ImageSet
from afield.inference.open import load
from afield.inference.predictor import Predictor
from afield.runs.inputs import RunInputs
from afield.runs.result import Run
from afield.runs.settings import Settings


@dataclass(frozen=True)
class Scorer:
    """Opens the folds of one cross-validation."""

    inputs: RunInputs
    settings: Settings
    progress: bool

    def open(self, run: Run, catalogue: Catalogue, ids: np.ndarray) -> tuple[Predictor, ImageSet]:
        """The run's model, and these images of the catalogue."""
        settings, module = self.settings, self.inputs.module
        model = load(
            run, device=settings.train.device, backbone=module, method=settings.method_class
        )
        labels = catalogue.labels_for(model.classes)[ids]
        return model, ImageSet(catalogue, ids, labels, (), settings.data.max_unreadable)

    def open_domains(self, run: Run) -> tuple[Predictor, ImageSet]:
        """The run's model, and the domains that it held out."""
        data, holdout = self.settings.data, list(run.holdout_accuracy)
        screening = self.inputs.screener.screen(data, [*run.sources, *holdout])
        split = split_data(screening, run.sources, holdout, data, self.settings.train.seed)
        return self.open(run, screening.catalogue, np.concatenate([*split.test.values()]))

    def robustness(self, runs: list[Run]) -> dict[str, Any] | None:
        """Of the runs' held-out domains together. Folds may differ in their classes."""
        parts, each = [], MOST_IMAGES // len(runs) + 1
        for model, images in map(self.open_domains, runs):
            shared = np.full(len(model.classes) + 1, -1)  # The last is for classes that it lacks.
            shared[images.labels] = images.catalogue.label_ids[images.ids]
            parts.append(shared[predict_corrupted(model, images, each, progress=self.progress)])
        return robustness_table(parts)
