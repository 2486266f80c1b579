"""The test images that say nothing of how a model will do, because it has seen them."""

import numpy as np

from afield.inference.features import FeatureTable
from afield.inference.overlap import find_overlap
from afield.inference.predictor import Predictor


def find_seen(model: Predictor, table: FeatureTable) -> tuple[np.ndarray, list[str]]:
    """The ids of the images that it was fitted on, their copies and their groups; and warnings."""
    ids, warnings = [], []
    for name, part in table.by_domain().items():
        overlap = find_overlap(model.metadata, part)
        seen, causes = part.ids[overlap.mask()], overlap.describe()
        warning = f"On {name} the scores are too good. {' '.join(causes)}"
        if name in model.sources and not knows_its_images(model):
            seen = part.ids
            warning = f"The model was trained on a domain named {name}, which may be these images."
        ids.append(seen)
        if len(seen):
            warnings.append(f"{warning} Criteria and comparisons leave those images out.")
    return np.concatenate(ids), warnings


def knows_its_images(model: Predictor) -> bool:
    """A model from an earlier release has no record of its training images."""
    return not model.sources or any(x.role == "training" for x in model.metadata.seen.batches)
