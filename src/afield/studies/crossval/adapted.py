"""What `adapt` without labels would add to a fold of a cross-validation."""

import numpy as np

from afield.adaptation.adapt import source_of
from afield.adaptation.class_prior import MOST_IMAGES
from afield.errors import require_known_format
from afield.files import read_json_object, write_json
from afield.runs.result import Run
from afield.seeds import stream
from afield.storage.run_folder import RunFolder
from afield.studies.crossval.held_out import Scorer

FORMAT_VERSION = 1


def adapted_accuracy(run: Run, scorer: Scorer) -> dict[str, float]:
    """Each half of a held-out domain is scored by the model adapted to the other half.

    So no image is adapted on and scored at once, and the figure covers the plain one's images.
    """
    stored = RunFolder(run.path).adapted
    if stored.is_file() and (known := read_json_object(stored)).get("accuracy"):
        require_known_format(stored, known.get("format_version", 1), FORMAT_VERSION)
        return known["accuracy"]
    model, images = scorer.open_domains(run)
    source, accuracy = source_of(model), {}
    for domain, found in images.predict(model, "Adapting", features=True).items():
        features, answers = found.features, found.predicted.copy()
        halves = np.array_split(stream("halves").permutation(len(answers)), 2)
        for scored, seen in (halves, halves[::-1]):
            if len(seen):
                head = source.adapt(features[seen[:MOST_IMAGES]]).head
                answers[scored] = head(features[scored]).argmax(axis=1)
        accuracy[domain] = float(np.mean(answers == found.labels))
    write_json(stored, {"format_version": FORMAT_VERSION, "accuracy": accuracy})
    return accuracy
