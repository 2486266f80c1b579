"""What `adapt` would add to a fold of a cross-validation."""

import numpy as np
import torch
from torch import nn

from afield.data.catalogue import Catalogue
from afield.data.checks.screening import screen
from afield.data.loading.reader import CatalogueReader
from afield.data.splits.split import split_data
from afield.errors import require_known_format
from afield.files import read_json_object, write_json
from afield.inference.classifier import load
from afield.inference.scoring import features_of
from afield.inference.shift import MOST_IMAGES
from afield.progress import Progress
from afield.run_folder import RunFolder
from afield.runs.adapt import shift_of
from afield.runs.result import Run
from afield.runs.settings import Settings
from afield.seeds import stream
from afield.training.loader import Loader

FORMAT_VERSION = 1


def adapted_accuracy(
    run: Run, catalogue: Catalogue, settings: Settings, module: nn.Module | None, progress: bool
) -> dict[str, float]:
    """Each half of a held-out domain is scored by the model adapted to the other half.

    So no image is adapted on and scored at once, and the figure covers the plain one's images.
    """
    stored = RunFolder(run.path).adapted
    if stored.is_file() and (known := read_json_object(stored)).get("accuracy"):
        require_known_format(stored, known.get("format_version", 1), FORMAT_VERSION)
        return known["accuracy"]
    model = load(run, device=settings.train.device, backbone=module, method=settings.method_class)
    holdout = list(run.holdout_accuracy)
    screening = screen(catalogue, settings.data, [*run.sources, *holdout])
    split = split_data(screening, run.sources, holdout, settings.data, settings.train.seed)
    reader = CatalogueReader(screening.catalogue, model.preprocessing, settings.data.max_unreadable)
    labels = screening.catalogue.labels_for(model.classes)
    loader = Loader(reader, labels, model.module.backbone.spec, model.device)

    accuracy = {}
    for domain, part in split.test.items():
        read = features_of(model.module, loader, {domain: part}, Progress(progress), "Adapting")
        indices, features = read[domain]
        with torch.no_grad():
            logits = model.module.head(torch.from_numpy(features).to(model.device)).cpu().numpy()
        halves = np.array_split(stream("halves").permutation(len(indices)), 2)
        for scored, seen in (halves, halves[::-1]):
            if len(seen):
                logits[scored] -= shift_of(model, features[seen[:MOST_IMAGES]]).logits
        accuracy[domain] = float(np.mean(logits.argmax(axis=1) == labels[indices]))
    write_json(stored, {"format_version": FORMAT_VERSION, "accuracy": accuracy})
    return accuracy
