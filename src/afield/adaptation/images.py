"""A new site's unlabelled images, as a model sees them."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from afield.config.options import Assignments
from afield.data.settings import data_settings
from afield.errors import AfieldError
from afield.inference.inputs import expand_images, read_manifests
from afield.inference.novelty import FeatureStatistics
from afield.inference.predictor import Output, Predictor
from afield.progress import Progress
from afield.seeds import stream

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class SiteSample:
    """The readable images of a random draw from a site's, which are `listed` in all."""

    images: list[Any]
    logits: np.ndarray
    features: np.ndarray
    listed: int
    unreadable: int

    @classmethod
    def read(
        cls, model: Predictor, images: Any, most: int, reading: Assignments, progress: bool
    ) -> "SiteSample":
        listed = list(expand_images(read_manifests(images, data_settings(reading, "a manifest"))))
        drawn = [listed[i] for i in sorted(stream("adapt").permutation(len(listed))[:most])]
        drawn = [each.read() if hasattr(each, "read") else each for each in drawn]  # To reread.
        outputs: list[Output] = []
        failed: set[int] = set()

        def skip(error: AfieldError) -> None:
            log.warning("%s It is skipped.", error)
            failed.add(len(outputs) + len(failed))

        with Progress(progress).task("Reading the new site", len(drawn)) as advance:
            for output in model.outputs(drawn, skip, cached=True):
                outputs.append(output)
                advance(1)
        if not outputs:
            raise AfieldError("There is no readable image among those given. Check the paths.")
        _, logits, features = zip(*outputs, strict=True)
        if not np.isfinite(logits).all():
            raise AfieldError("The model's outputs are not finite, so its training has diverged.")
        kept = [each for place, each in enumerate(drawn) if place not in failed]
        return cls(kept, np.stack(logits), np.stack(features), len(listed), len(failed))

    @property
    def paths(self) -> list[str | None]:
        """None for an image that was given in memory."""
        return [os.fspath(each) if isinstance(each, Path) else None for each in self.images]


def reference_of(model: Predictor) -> FeatureStatistics:
    if model.card.reference is None:
        raise AfieldError("This model's run did not finish, so it knows nothing of its sources.")
    return model.card.reference
