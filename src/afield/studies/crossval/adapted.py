"""What `adapt` without labels would add to a fold of a cross-validation."""

import numpy as np

from afield.adaptation.refit import recentre
from afield.adaptation.source import Source
from afield.errors import AfieldError, require_known_format
from afield.files import read_json_object, write_json
from afield.inference.features import extract_features
from afield.methods.contract import Method
from afield.runs.result import Run
from afield.seeds import stream
from afield.storage.run_folder import RunFolder
from afield.studies.crossval.held_out import Scorer

FORMAT_VERSION = 1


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
