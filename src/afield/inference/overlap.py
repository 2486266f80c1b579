"""Which images of a table a model has seen, or has seen other images of the group of."""

import numpy as np

from afield.data.similarity.seen import Overlap, Role
from afield.inference.features import FeatureTable
from afield.inference.metadata import ModelMetadata
from afield.inference.predictor import Predictor
from afield.inference.shift_test import compare_batch


def find_overlap(
    metadata: ModelMetadata, table: FeatureTable, *, at_its_site: bool = False
) -> Overlap:
    """Compare the images of one site with the model's record.

    Any site may number its patients 1, 2, 3, so such names count only where the images are not
    shifted from those that had them.

    Args:
        at_its_site: The images come from where the model was adapted or calibrated.
    """

    def same_site(role: Role, rows: np.ndarray) -> bool:
        reference, sources = metadata.reference, 1
        if role in ("training", "validation"):
            reference, sources = metadata.source_reference or reference, len(metadata.sources)
        elif at_its_site or not metadata.adapted:  # Only `adapt` records the look of a site.
            return True
        if reference is None or not table.features.shape[1]:
            return True
        # The test takes its images for independent, so it gets one of each group.
        rows = rows[np.unique(table.groups[rows], return_index=True)[1]]
        return compare_batch(table.features[rows], reference, sources).verdict == "familiar"

    names = [table.catalogue.group(index) for index in table.ids.tolist()]
    return metadata.seen.find(table.fingerprints, names, same_site)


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
    return not model.sources or model.metadata.seen.has("training")
