"""Which images the student trains on, and which measure its agreement."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from afield.adaptation.inputs import group_names, groups_of
from afield.config.options import Assignments
from afield.data.problems import counted
from afield.data.similarity.seen import SeenImages
from afield.distillation.settings import DistillSettings
from afield.errors import AfieldError
from afield.inference.features import FeatureTable, extract_features
from afield.inference.image_set import ImageSet, source_images
from afield.inference.overlap import find_overlap, knows_its_images
from afield.inference.predictor import Predictor
from afield.metrics.folds import deal_folds
from afield.seeds import stream
from afield.targets import Target

_PARTS = 5
_LEAST_IMAGES, _MOST_TEST_IMAGES = 16, 2000


@dataclass(frozen=True, eq=False)
class Split:
    """The teacher's outputs for three sets of images. `test` shares no group with the others."""

    training: FeatureTable
    sources: FeatureTable | None
    test: FeatureTable
    warnings: list[str]

    @classmethod
    def read(
        cls,
        teacher: Predictor,
        images: Any,
        test: Any,
        set: Assignments,
        settings: DistillSettings,
        progress: bool,
    ) -> "Split":
        """Without `test`, a fifth of the images is held out. Of too many, a sample is read."""
        listed = ImageSet.unlabelled(images, set)
        others = None if test is None else ImageSet.unlabelled(test, set).sample(_MOST_TEST_IMAGES)
        site = _table(teacher, listed.sample(settings.views - settings.source_views), progress)
        warnings = []
        if others is None:
            strata = strata_of(site)
            # The largest groups are dealt first, so the last fold is the smallest.
            held = deal_folds(strata, groups_of([site], strata), _PARTS) == _PARTS - 1
            if not held.any() and len(site) >= _LEAST_IMAGES:
                raise AfieldError(
                    f"The images form fewer than {_PARTS} independent groups, so none can be held "
                    "out. Give others to measure the agreement on, with --test."
                )
            scored = site.take(held)
        else:
            scored = _table(teacher, others, progress)
            held = _related(site, scored)

        # The student needs a rule of its own, for which the teacher's labels should serve again.
        calibration = find_overlap(teacher.metadata, site, at_its_site=True).mask(["calibration"])
        if 2 * (calibration & ~held).sum() <= (~held).sum():
            held |= calibration
        else:
            warnings.append(
                "Most of the images were used to calibrate the teacher. The student trains on "
                "them, so calibrating it will need others."
            )
        if (count := int((~held).sum())) < _LEAST_IMAGES:
            raise AfieldError(
                f"Only {counted(count, 'image')} of {len(site):,} can be trained on, beside those "
                f"that measure the agreement. Give {_LEAST_IMAGES} at the least, and better 200."
            )
        sources = _sources(teacher, settings.source_views, scored, progress)
        return cls(site.take(~held), sources, scored, warnings)


def given_classes(target: Target, logits: np.ndarray) -> np.ndarray:
    """Images × classes: the likeliest class of each image, or all the labels that it is given."""
    present = target.present(logits)
    return (
        np.arange(logits.shape[1]) == logits.argmax(axis=1)[:, None] if present is None else present
    )


def strata_of(table: FeatureTable) -> np.ndarray:
    """The likeliest class of each image. Of several labels, the rarest."""
    present = table.target.present(table.logits)
    return table.logits.argmax(axis=1) if present is None else table.target.strata(present)


def _table(teacher: Predictor, images: Any, progress: bool) -> FeatureTable:
    table = extract_features(teacher, images, "Reading the images", progress=progress)
    if not np.isfinite(table.logits).all():
        raise AfieldError("The teacher's outputs are not finite, so its training has diverged.")
    return table


def _related(table: FeatureTable, others: FeatureTable) -> np.ndarray:
    """Which rows are copies of the others, or in a group with one."""
    record = SeenImages().add("validation", others.fingerprints, group_names(others))
    return record.find(table.fingerprints, group_names(table)).mask()


def _sources(
    teacher: Predictor, count: int, test: FeatureTable, progress: bool
) -> FeatureTable | None:
    """Images that the teacher was trained on, if they are still where its run read them."""
    files = source_images(teacher.path.parent, count, stream("sources")) if teacher.path else []
    if not files:
        return None
    table = _table(teacher, files, progress)
    usable = ~_related(table, test)
    if knows_its_images(teacher):  # A source domain may have a test part.
        usable &= find_overlap(teacher.metadata, table).images.get("training", False)
    return table.take(usable) if usable.any() else None
