"""What `adapt` would add to a fold of a cross-validation."""

import numpy as np

from afield.data.loading.reader import CatalogueReader
from afield.data.splits.split import split_data
from afield.errors import require_known_format
from afield.files import read_json_object, write_json
from afield.inference.classifier import load
from afield.inference.scoring import Loader, predict_split
from afield.inference.shift import MOST_IMAGES
from afield.progress import Progress
from afield.run_folder import RunFolder
from afield.runs.adapt import shift_of
from afield.runs.inputs import RunInputs
from afield.runs.result import Run
from afield.runs.settings import Settings
from afield.runtime.context import Runtime
from afield.seeds import stream

FORMAT_VERSION = 1


def adapted_accuracy(
    run: Run, inputs: RunInputs, settings: Settings, progress: bool
) -> dict[str, float]:
    """Each half of a held-out domain is scored by the model adapted to the other half.

    So no image is adapted on and scored at once, and the figure covers the plain one's images.
    """
    stored = RunFolder(run.path).adapted
    if stored.is_file() and (known := read_json_object(stored)).get("accuracy"):
        require_known_format(stored, known.get("format_version", 1), FORMAT_VERSION)
        return known["accuracy"]
    model = load(
        run, device=settings.train.device, backbone=inputs.module, method=settings.method_class
    )
    holdout = list(run.holdout_accuracy)
    screening = inputs.screener.screen(settings.data, [*run.sources, *holdout])
    split = split_data(screening, run.sources, holdout, settings.data, settings.train.seed)
    reader = CatalogueReader(screening.catalogue, model.preprocessing, settings.data.max_unreadable)
    labels = screening.catalogue.labels_for(model.classes)
    loader = Loader(reader, labels, Runtime(model.device, Progress(progress)))

    accuracy = {}
    scores = predict_split(model.module, loader, split.test, "Adapting", features=True)
    for domain, found in scores.items():
        indices, features, logits = found.indices, found.features, found.logits
        halves = np.array_split(stream("halves").permutation(len(indices)), 2)
        for scored, seen in (halves, halves[::-1]):
            if len(seen):
                logits[scored] -= shift_of(model, features[seen[:MOST_IMAGES]]).logits
        accuracy[domain] = float(np.mean(logits.argmax(axis=1) == labels[indices]))
    write_json(stored, {"format_version": FORMAT_VERSION, "accuracy": accuracy})
    return accuracy
