"""The images that an int8 file is calibrated and checked on: a site's, wherever there are any."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from afield.config.sizes import height_width
from afield.data.images.read import UnreadableImageError
from afield.data.loading.threads import or_error
from afield.data.readers.unlabelled import list_images
from afield.errors import AfieldError
from afield.exporters.agreement import drawn_images
from afield.files import PathLike
from afield.inference.image_set import run_catalogue
from afield.inference.predictor import Input, Predictor
from afield.inference.tiled import TiledImage
from afield.seeds import stream
from afield.storage.run_folder import RunFolder
from afield.storage.site_folder import current_model, image_files

log = logging.getLogger(__name__)

SITE, SOURCES, PATTERNS = "the site", "the sources", "random patterns"
_TO_CALIBRATE, _OF_SOURCES, _OF_NEW_DOMAINS = 32, 128, 1000
_MOST_TILES, _LEAST_TILED_IMAGES = 4000, 10


class Int8Images(NamedTuple):
    """Preprocessed images. Those to `check` on are by where they are from."""

    calibration: list[np.ndarray]
    check: dict[str, list[Input]]


def int8_images(model: Predictor, run: PathLike, images: Any = None) -> Int8Images:
    """`images`, or else those of the run's site, or else of its sources and held-out domains."""
    site = _site_files(model, run) if images is None else _listed(images)
    if sample := _draw(model, site or [], _TO_CALIBRATE + _OF_NEW_DOMAINS):
        return _split(sample, SITE)
    if images is not None:
        raise AfieldError("None of --images can be read. Check the paths.")
    if site is not None:
        raise AfieldError(
            f"The images of the site of {run} cannot be found, and int8 is to be checked on them. "
            "Pass some with --images."
        )
    sources, held_out = _run_files(model)
    if not (sample := _draw(model, sources, _TO_CALIBRATE + _OF_SOURCES)):
        log.warning(
            "The run's images are not at hand, so the int8 file is calibrated and checked on "
            "random patterns, and may seem to find new domains. Pass real ones with --images."
        )
        size = height_width(model.preprocessing.size)
        return _split(drawn_images(3 * _TO_CALIBRATE, *size), PATTERNS)
    # Held-out domains only check the file, so that `evaluate` on them stays honest.
    found, count = _split(sample, SOURCES), _OF_NEW_DOMAINS // max(len(held_out), 1)
    for domain, files in held_out.items():
        if sample := _draw(model, files, count):
            found.check[f"the held-out domain {domain}"] = sample
    if len(found.check) == 1:
        log.warning(
            "The int8 file is checked on the sources' images alone. At a new site it can change "
            "far more labels: pass some images from there with --images."
        )
    return found


def _split(sample: list[Any], name: str) -> Int8Images:
    if isinstance(sample[0], TiledImage):  # A few tiles of each are too few to flatter the check.
        images, rng = sample[:_TO_CALIBRATE], stream("export")
        tiles = [x for each in images for x in each.sample(_TO_CALIBRATE // len(images), rng)]
        return Int8Images(tiles, {name: sample})
    count = min(_TO_CALIBRATE, -(-len(sample) // 3))
    return Int8Images(sample[:count], {name: sample[count:] or sample})


def _site_files(model: Predictor, run: PathLike) -> list[Any] | None:
    """The images of a site, or those that a run was adapted to. None if there never were any."""
    if current_model(run) is not None:
        return image_files(run, 2 * _OF_NEW_DOMAINS)
    places: Any = None
    with suppress(AfieldError):  # A model file may stand alone.
        places = model.path and RunFolder(model.path.parent).read_config().get("site_images")
    return _listed([each for each in places if Path(each).exists()]) if places else None


def _run_files(model: Predictor) -> tuple[Sequence[Any], dict[str, Sequence[Any]]]:
    """Some images of the run's sources, and of each held-out domain."""
    if not (found := model.path and run_catalogue(model.path.parent)):
        return [], {}
    catalogue, data = found

    def some(domains: Sequence[str]) -> list[Any]:
        indices = stream("export").permutation(catalogue.indices_of(domains))
        return [catalogue.source(index) for index in indices[:_OF_NEW_DOMAINS]]

    held_out = [name for name in data.get("holdout", ()) if name in catalogue.domains]
    return some(data["sources"]), {name: some([name]) for name in held_out}


def _listed(images: Any) -> list[Any]:
    return [each.image for each in list_images(images)]


def _draw(model: Predictor, sources: Sequence[Any], count: int) -> list[Input]:
    shuffled = (sources[place] for place in stream("export").permutation(len(sources)))
    if (pooling := model.metadata.pooling) is not None:
        images = (TiledImage(source, pooling.tiling, model.preprocessing) for source in shuffled)
        return list(islice(_within_budget(images), count))
    decoded = map(or_error(model.preprocessing), shuffled)
    return list(islice((x for x in decoded if not isinstance(x, UnreadableImageError)), count))


def _within_budget(images: Iterable[TiledImage]) -> Iterator[TiledImage]:
    """The readable ones. They are cut again for each use, so that their pixels are not kept."""
    count = tiles = 0
    for image in images:
        if count >= _LEAST_TILED_IMAGES and tiles >= _MOST_TILES:
            return
        with suppress(UnreadableImageError):
            count, tiles = count + 1, tiles + sum(1 for _ in image)
            yield image
