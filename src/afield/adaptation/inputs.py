"""The images and labels that `assess`, `adapt` and `calibrate` are given, as tables."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from afield.config.options import Assignments
from afield.data.names import name_key
from afield.data.open import DataSource, open_images
from afield.data.settings import data_settings
from afield.data.similarity.groups import independent_groups
from afield.errors import AfieldError
from afield.inference.features import FeatureTable, extract_features
from afield.inference.image_set import ImageSet
from afield.inference.predictor import Predictor
from afield.targets import Target

# The column in which `assess` says what it drew an image for, and its two values.
PURPOSE, TO_FIT, TO_MEASURE = "purpose", "adapt", "calibrate or evaluate"
_STATUS, _NO_CLASS = "status", "none of these"
MOST_IMAGES = 2000


@dataclass(frozen=True, eq=False)
class Labels:
    """Labelled images, and those that were listed with them and left blank.

    Attributes:
        purposes: For each labelled image, what `assess` drew it for, or "".
        blank: The images with no label, if there are any.
        no_class: Which of those the labeller said are of none of the classes.
    """

    table: FeatureTable
    purposes: np.ndarray
    blank: FeatureTable | None
    no_class: np.ndarray

    @classmethod
    def read(
        cls,
        model: Predictor,
        data: DataSource,
        set: Assignments,
        progress: bool,
        domain: str | Sequence[str] | None = None,
    ) -> "Labels":
        defaults = {} if model.target.multi_label else {"data.blank_label": "skip"}
        images = ImageSet.labelled(model, data, domain=domain, set=set, defaults=defaults)
        table = _finite(extract_features(model, images, "Reading the labels", progress=progress))
        listed = _listed(data, set)
        ids = {} if listed is None else {_key(name): i for i, name in enumerate(listed.names)}

        def column(name: str, of: FeatureTable) -> np.ndarray:
            places = (ids.get(_key(each)) for each in of.names)
            rows = (listed.catalogue.row(i) if listed and i is not None else None for i in places)
            cells = ({name_key(k): x for k, x in (row or {}).items()}.get(name) for row in rows)
            return np.array([str(cell or "").strip().lower() for cell in cells])

        if not (skipped := images.catalogue.skipped):
            return cls(table, column(PURPOSE, table), None, np.zeros(0, bool))
        # Read from their table, they keep their groups.
        places = [ids[key] for key in map(_key, skipped) if key in ids]
        found = listed.take(np.array(places)) if listed and len(places) == len(skipped) else skipped
        blank = extract_features(model, found, "Reading the skipped images", progress=progress)
        return cls(table, column(PURPOSE, table), blank, column(_STATUS, blank) == _NO_CLASS)

    @property
    def tables(self) -> list[FeatureTable]:
        return [self.table] if self.blank is None else [self.table, self.blank]


def site_table(model: Predictor, images: object, set: Assignments, progress: bool) -> FeatureTable:
    """A site's images. Of more than `MOST_IMAGES`, the same random sample each time."""
    sample = ImageSet.unlabelled(images, set).sample(MOST_IMAGES)
    return _finite(extract_features(model, sample, "Reading the new site", progress=progress))


def group_names(table: FeatureTable) -> list[str]:
    return [table.catalogue.group(index) for index in table.ids.tolist()]


def groups_of(tables: Sequence[FeatureTable], labels: np.ndarray) -> np.ndarray:
    """A number for each row of the tables, equal within a group and among near-duplicates."""
    fingerprints = np.concatenate([each.fingerprints for each in tables])
    groups = np.concatenate([each.groups for each in tables])
    return independent_groups(fingerprints, groups, Target.of(labels).strata(labels))


def _listed(data: DataSource, set: Assignments) -> ImageSet | None:
    """DATA with all its rows and columns, if it is a table."""
    is_file = isinstance(data, str | os.PathLike) and all(
        Path(each).expanduser().is_file() for each in os.fspath(data).split(",")
    )
    if not is_file and not hasattr(data, "columns"):
        return None
    try:
        files = os.fspath(data).split(",") if is_file else data  # type: ignore[arg-type]
        catalogue = open_images(files, data_settings(set, "a list of images"))
    except AfieldError:  # Some kinds of label file list no images by themselves.
        return None
    return ImageSet(catalogue, np.arange(len(catalogue)))


def _key(name: str) -> str:
    return os.path.abspath(name)  # noqa: PTH100 (resolving would ask the disk for each)


def _finite(table: FeatureTable) -> FeatureTable:
    if not np.isfinite(table.logits).all():
        raise AfieldError("The model's outputs are not finite, so its training has diverged.")
    return table
