"""Which tiles of the source images show which class, by the data's boxes or masks."""

from collections.abc import Mapping, Sequence

import numpy as np

from afield.data.names import name_key
from afield.data.regions import Region, coverage, regions_of
from afield.inference.tiled import TileOutputs
from afield.runs.inputs import RunInputs
from afield.runs.prepare import PreparedData

_ENOUGH = 0.5  # Of what the tile with most of a region has of it.


def tile_marks(
    inputs: RunInputs, run: PreparedData, images: Mapping[int, TileOutputs]
) -> dict[int, np.ndarray]:
    """By annotated image, tiles × classes as `Bags` takes them."""
    if not run.settings.tiles.annotations:
        return {}
    classes, labels = run.metadata.classes, run.loader.labels
    marks = {}
    for index, regions in regions_of(run.screening.catalogue, images, inputs.data).items():
        own = np.flatnonzero(labels[index] == 1) if labels.ndim == 2 else [labels[index]]
        covered = coverage(regions, images[index].boxes.tolist(), images[index].size)
        marks[index] = marks_of(regions, covered, classes, own)
    return marks


def marks_of(
    regions: Sequence[Region],
    covered: np.ndarray,
    classes: Sequence[str],
    own: Sequence[int] | np.ndarray,
) -> np.ndarray:
    """A region that names no class is of the image's own. If it has several, it is of no use."""
    named = {name_key(name): label for label, name in enumerate(classes)}
    shown, touched = np.zeros((2, len(covered), len(classes)), bool)
    for region, column in zip(regions, covered.T, strict=True):
        label = named.get(name_key(region.label or ""), own[0] if len(own) == 1 else None)
        if label is None:
            touched[column > 0] = True
        else:
            touched[column > 0, label] = True
            shown[:, label] |= (column > 0) & (column >= _ENOUGH * column.max())
    return np.where(shown, 1, -touched.astype(np.int8))
