"""The table of features, and the one function that makes it from images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from afield.data.images.read import UnreadableImageError
from afield.data.loading.reader import CatalogueReader
from afield.data.loading.threads import or_error
from afield.data.similarity.fingerprints import DECODE_SIZE, fingerprint
from afield.errors import AfieldError, listing
from afield.inference.image_set import ImageSet
from afield.inference.predictor import Decoded, Input, Predictor
from afield.metrics.predictions import Predictions
from afield.targets import Target

# From a decoded image and its source (a path, or what was given in memory) to a value.
Extra = Callable[[Image.Image, Any], Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureTable(ImageSet):
    """A row for each readable image of a set, in the set's order.

    Attributes:
        features: What the head classifies, in float32. No columns if they were not asked for.
        logits: Before the temperature.
        target: What the logits mean to the model that computed them.
        fingerprints: By which an image is recognised, whatever its name or format.
        extras: By name, the values of each `Extra`.
        unreadable: The ids of the images that were left out.
        unknown: Which images the model's rule takes to be of no class, if the rule says.
        boxes: From a tiled model, the `boxes` of each image's prediction.
    """

    features: np.ndarray
    logits: np.ndarray
    target: Target
    fingerprints: np.ndarray
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    unreadable: tuple[int, ...] = ()
    unknown: np.ndarray | None = None
    boxes: np.ndarray | None = None

    def predictions(self) -> Predictions:
        """The labelled rows as the metrics take them: with logits after the temperature."""
        assert self.labels is not None
        found = Predictions(self.ids, self.labels, self.logits, self.features, unknown=self.unknown)
        return found.under(self.target)


def extract_features(
    model: Predictor,
    images: ImageSet | Any,
    title: str = "Computing features",
    *,
    extras: Mapping[str, Extra] | None = None,
    features: bool = True,
    cached: bool = True,
    progress: bool = True,
) -> FeatureTable:
    """Decode each image once and run the model on it. An unreadable one is logged and left out.

    No batch mixes domains.

    Args:
        images: An `ImageSet`, or anything that `predict` takes.
        extras: Functions to apply to each decoded image, on the decoding threads. A large image
            may have been decoded at a reduced size.
        features: False keeps the logits alone, unless the model's rule needs features.
        cached: Use the feature cache, where it pays. The results are the same.
    """
    images = images if isinstance(images, ImageSet) else ImageSet.unlabelled(images)
    catalogue, wanted = images.catalogue, extras or {}
    if not len(images):
        raise AfieldError("There is no image among those given. Check the paths.")

    def decode(index: int) -> Decoded:
        source = catalogue.source(index)
        image = model.preprocessing.read(source, catalogue.name(index))
        pixels: Input = model.preprocessing.resized(image, source)
        if model.metadata.pooling is not None:
            pixels = model.prepare(source, catalogue.name(index))
        whole = image
        if model.preprocessing.decode_size <= min(image.size) < DECODE_SIZE:  # Perhaps reduced.
            whole = replace(model.preprocessing, size=DECODE_SIZE // 2).read(source)
        return pixels, [fingerprint(whole, source), *(f(image, source) for f in wanted.values())]

    features = features or model.metadata.marks_unknown
    logits = np.empty((len(images), len(model.classes)), np.float32)
    rows = np.empty((len(images), model.num_features if features else 0), np.float32)
    values: list[Any] = [None] * len(images)
    read, domains = np.zeros(len(images), bool), images.domains
    reader = CatalogueReader(catalogue, model.preprocessing, images.max_unreadable)
    how = {"features": features, "cached": cached, "serial": not reader.thread_safe}
    boxes = np.empty(len(images), object)
    sources = map(or_error(catalogue.source), images.ids.tolist())
    with model.progress(title, sources, len(images), progress) as (advance, counting):
        for domain in np.unique(domains):
            places = np.flatnonzero(domains == domain)
            outcomes = model.map(decode, images.ids[places].tolist(), **how, **counting)
            for place, outcome in zip(places.tolist(), outcomes, strict=True):
                if isinstance(outcome, UnreadableImageError):
                    reader.skip(int(images.ids[place]), outcome)
                else:
                    logits[place], own, tiles, values[place] = outcome
                    boxes[place] = model.boxes(logits[place], tiles)
                    rows[place], read[place] = own[: rows.shape[1]], True
                advance(1)
    if unread := [catalogue.domains[each] for each in np.setdiff1d(domains, domains[read])]:
        which = "those given" if images.labels is None else listing(unread)
        raise AfieldError(f"No image of {which} can be read. `afield check` says why.")
    kept, rows = images.take(read), rows if read.all() else rows[read]
    fingerprints, *columns = map(np.array, zip(*filter(None, values), strict=True))
    return FeatureTable(
        *(catalogue, kept.ids, kept.labels, images.warnings, images.max_unreadable),
        features=rows,
        unknown=model.metadata.unknown(rows),
        boxes=None if model.metadata.pooling is None else boxes[read],
        logits=logits[read],
        target=model.target,
        fingerprints=fingerprints,
        extras=dict(zip(wanted, columns, strict=True)),
        unreadable=tuple(images.ids[~read].tolist()),
    )
