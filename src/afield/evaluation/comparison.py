"""Two models on the same images, where each image is its own control."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from afield.evaluation.result import with_near_duplicates
from afield.inference.features import FeatureTable
from afield.inference.locate import model_name
from afield.inference.predictor import Predictor
from afield.metrics.classification import paired_difference


def compare(
    model: Predictor,
    table: FeatureTable,
    baseline: Predictor,
    other: FeatureTable,
    seen: np.ndarray,
) -> dict[str, Any]:
    """The model's gain over a baseline in each domain, without the images that are `seen`."""
    catalogue, domains = table.catalogue, {}
    names = list(dict.fromkeys([*model.classes, *baseline.classes, *catalogue.classes]))
    other = other.take(~np.isin(other.ids, seen))
    ours = table.take(np.isin(table.ids, other.ids)).by_domain()
    for domain, theirs in other.by_domain().items():
        own = ours[domain]
        truth = _places(catalogue.classes, names)[catalogue.label_ids[theirs.ids]]
        for each in (theirs, own):  # The data may spell a class otherwise than a model does.
            labels = each.predictions().labels
            truth = np.where(labels < 0, truth, _places(each.target.classes, names)[labels])
        old, new = _predicted(theirs, names), _predicted(own, names)
        groups = with_near_duplicates(own.groups, own.fingerprints, truth)
        found = paired_difference(truth, old, new, groups, names)
        by_class = {name: _named(each) for name, each in found.pop("by_class").items()}
        domains[domain] = {
            "images": len(truth),
            "fixed": int(np.sum((new[0] == truth) & (old[0] != truth))),
            "broken": int(np.sum((new[0] != truth) & (old[0] == truth))),
            **_named(found),
            "by_class": by_class,
        }
    about = {"name": model_name(baseline.path), "model_id": baseline.model_id}
    return about | {"precision": baseline.precision, "domains": domains}


def _places(classes: Sequence[str], names: list[str]) -> np.ndarray:
    place = {name: number for number, name in enumerate(names)}
    return np.array([place[name] for name in classes])


def _predicted(table: FeatureTable, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Labels and probabilities among `names`, of which the model may know only some."""
    places, probabilities = _places(table.target.classes, names), np.zeros((len(table), len(names)))
    probabilities[:, places] = table.target.probabilities(table.logits)
    return places[table.target.predict(table.logits)], probabilities


def _named(differences: dict[str, Any]) -> dict[str, Any]:
    keys = {"model": "second", "baseline": "first", "gain": "difference", "interval": "interval"}
    return {
        metric: found and {new: found[old] for new, old in keys.items()}
        for metric, found in differences.items()
    }
