"""The images on which an export is calibrated and checked."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from afield.data.images.read import UnreadableImageError
from afield.data.loading.threads import or_error
from afield.data.open import open_data
from afield.data.readers.unlabelled import list_images
from afield.data.settings import READING_SETTINGS, data_settings
from afield.errors import AfieldError
from afield.inference.predictor import Predictor
from afield.seeds import stream
from afield.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_COUNT = 96
_DISCS = 300


def sample_images(model: Predictor, images: Any = None) -> list[np.ndarray]:
    """Some of `images`, or else of the run's sources, or else drawn ones, all preprocessed."""
    if images is not None:
        if sample := _draw(model, [each.image for each in list_images(images)]):
            return sample
        raise AfieldError("None of --images can be read. Check the paths.")
    with suppress(AfieldError, KeyError, TypeError):  # A model file may stand alone.
        if sample := _draw(model, _source_images(model)):
            return sample
    log.warning(
        "The run's images are not at hand, so the int8 file is calibrated and checked on random "
        "patterns, and may seem to find new domains. Pass some real images with --images."
    )
    return drawn_images(_COUNT, model.preprocessing.size, model.preprocessing.size)


def drawn_images(count: int, height: int, width: int) -> list[np.ndarray]:
    """Overlapping discs of all sizes: the dead leaves model, which has a photo's statistics."""
    rng, images = stream("export", height, width), []
    for _ in range(count):
        image = Image.new("RGB", (width, height), "grey")
        canvas, palette = ImageDraw.Draw(image), rng.integers(0, 256, (4, 3))
        for rank in range(1, _DISCS):
            centre, radius = rng.random(2) * (width, height), max(width, height) / 2 / rank**0.6
            colour = rng.dirichlet([0.3] * len(palette)) @ palette
            canvas.circle(centre.tolist(), radius, tuple(colour.astype(int).tolist()))
        images.append(np.asarray(image))
    return images


def _draw(model: Predictor, sources: Sequence[Any]) -> list[np.ndarray]:
    shuffled = (sources[place] for place in stream("export").permutation(len(sources)))
    decoded = map(or_error(model.preprocessing), shuffled)
    return list(islice((x for x in decoded if not isinstance(x, UnreadableImageError)), _COUNT))


def _source_images(model: Predictor) -> list[Any]:
    if model.path is None:
        return []
    config = RunFolder(model.path.parent).read_config()
    stored = config["settings"]["data"]
    given = {f"data.{key}": stored[key] for key in READING_SETTINGS if stored.get(key) is not None}
    catalogue = open_data(config["data"]["absolute_location"], data_settings(given, "an export"))
    indices = stream("export").permutation(catalogue.indices_of(config["data"]["sources"]))
    return [catalogue.source(index) for index in indices[: 2 * _COUNT]]
