"""Scoring a fold's finished model again on its held-out images: corrupted, or after adapting."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from afield.adaptation.refit import recentre
from afield.adaptation.source import Source
from afield.data.catalogue import Catalogue
from afield.data.splits.split import split_data
from afield.errors import AfieldError, require_known_format
from afield.evaluation.robustness import MOST_IMAGES, predict_corrupted, robustness_table
from afield.files import read_json_object, write_json
from afield.inference.features import extract_features
from afield.inference.image_set import ImageSet
from afield.inference.open import load
from afield.inference.predictor import Predictor
from afield.methods.contract import Method
from afield.runs.inputs import RunInputs
from afield.runs.result import Run
from afield.runs.settings import Settings
from afield.seeds import stream
from afield.storage.run_folder import RunFolder

FORMAT_VERSION = 1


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


def require_adaptable(method: type[Method]) -> None:
    """Refuse before the folds are trained what `adapt` would refuse after."""
    if method.depends_on_batch or not method.ends_in_head():
        raise AfieldError(f"--adapt refits the head, and {method.__name__} predicts its own way.")


def adapted_accuracy(run: Run, scorer: Scorer) -> dict[str, float]:
    """Each half of a held-out domain is scored by the model adapted to the other half.

    So no image is adapted on and scored at once, and the figure covers the plain one's images.
    """
    stored = RunFolder(run.path).adapted
    if stored.is_file() and (known := read_json_object(stored)).get("accuracy"):
        require_known_format(stored, known.get("format_version", 1), FORMAT_VERSION)
        return known["accuracy"]
    model, images = scorer.open_domains(run)
    source, accuracy = Source.of(model), {}
    table = extract_features(model, images, "Adapting", progress=scorer.progress)
    for domain, found in table.by_domain().items():
        features, predicted = found.features, found.target.predict(found.logits)
        halves = np.array_split(stream("halves").permutation(len(predicted)), 2)
        for scored, seen in (halves, halves[::-1]):
            if len(seen):
                head = recentre(source, features[seen])
                predicted[scored] = found.target.predict(head(features[scored]))
        accuracy[domain] = float(np.mean(predicted == found.labels))
    write_json(stored, {"format_version": FORMAT_VERSION, "accuracy": accuracy})
    return accuracy
