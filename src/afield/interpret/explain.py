"""`afield.explain`: maps of where a model looks, drawn over the images."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from afield.data.images.raster import open_raster
from afield.errors import AfieldError
from afield.files import PathLike
from afield.inference.backends.torch import Classifier, load
from afield.inference.extract import to_input
from afield.inference.prediction import Prediction, TileBox
from afield.interpret.inputs import InputImage, InputImages
from afield.interpret.maps import Map, main_map, relation_map
from afield.interpret.overlay import mark_point, overlay, sheet
from afield.interpret.tile_map import tile_map
from afield.progress import Progress
from afield.views.boxes import with_boxes

log = logging.getLogger(__name__)

_LONGEST_SIDE, _LEAST_SIDE_WITH_CAPTION = 2048, 224


@dataclass(frozen=True)
class Explanation:
    """One model's map of one image.

    Attributes:
        path: The image, or None if it was given in memory.
        picture: The PNG that shows the map.
        kind: "attention", "relation", "activation", "anomaly" or "tiles".
        peak: Where the map is highest: x and y in the upright image.
        grid: The map itself, rows × columns over the whole image.
        boxes: From a tiled model, those of its prediction.
    """

    path: str | None
    picture: str
    run: str
    label: str
    confidence: float
    kind: str
    peak: tuple[int, int]
    grid: list[list[float]]
    boxes: tuple[TileBox, ...] | None = None


def explain(
    run: PathLike,
    images: Any,
    out: PathLike,
    *,
    compare: PathLike | None = None,
    block: int | None = None,
    point: tuple[float, float] | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> list[Explanation]:
    """Write a PNG for each image: attention for a ViT or ConvTran, else class activation.

    For an anomaly detector it is the novelty of each patch. For a tiled model it is the probability
    of each tile, with the boxes of the prediction and close-ups of them.

    Args:
        compare: A second run, whose maps are set beside the first's.
        block: The block whose attention is shown, from 1; by default the last.
        point: x and y of a pixel in the upright image, for its relation map as well.
        overwrite: Replace pictures that were edited.
        options: Those of `afield.load`.
    """
    runs = [run] if compare is None else [run, compare]
    models = [(os.fspath(each), load(each, **options)) for each in runs]
    for _, model in models if block is not None or point is not None else ():
        model.require_whole_images("--block or --point")
    if any(model.module.depends_on_batch for _, model in models):
        log.warning("Each image is explained alone, so its label may differ from one in a batch.")
    inputs = InputImages(images, Path(out).expanduser(), models[0][1].preprocessing, overwrite)
    kinds = ["attention", "activation", "anomaly", "tiles"] if compare is None else ["compared"]
    inputs.require_free(kinds if point is None else [*kinds, "relation"])
    found: list[Explanation] = []
    with Progress(progress).task("Drawing maps", len(inputs.sources)) as advance:
        for item in inputs:
            fractions = _fractions(point, item, alone=len(inputs.sources) == 1)
            maps = [_maps(model, item, block, fractions) for _, model in models]
            for alike in zip(*maps, strict=True):
                found += _draw(item, models, alike, fractions)
            advance(1)
    return found


def _fractions(
    point: tuple[float, float] | None, item: InputImage, alone: bool
) -> tuple[float, float] | None:
    if point is None:
        return None
    (x, y), (width, height) = point, item.size
    if 0 <= x < width and 0 <= y < height:
        return (x + 0.5) / width, (y + 0.5) / height
    fault = f"--point {x:g},{y:g} is outside {item.path or 'the image'}, of {width} × {height}."
    if alone:
        raise AfieldError(f"{fault} Give X,Y in pixels from the top left corner.")
    log.warning("%s It gets no relation map.", fault)
    return None


def _maps(
    model: Classifier, item: InputImage, block: int | None, point: tuple[float, float] | None
) -> list[tuple[Map, Prediction]]:
    source = _source(item)
    if model.metadata.pooling is not None:
        return [tile_map(model, source)]
    (prediction,) = model.predict(source)
    pixels = to_input([model.preprocessing(source)], model.module.backbone.spec, model.device)
    maps = [main_map(model.module, pixels, model.classes.index(prediction.label), block)]
    if point is not None:
        maps.append(relation_map(model.module, pixels, point, block))
    return [(each, prediction) for each in maps]


def _source(item: InputImage) -> Any:
    """The file where there is one, so that the prediction equals `predict`'s."""
    return item.path if item.path and Path(item.path).is_file() else item.image


def _draw(
    item: InputImage,
    models: list[tuple[str, Classifier]],
    maps: tuple[tuple[Map, Prediction], ...],
    point: tuple[float, float] | None,
) -> list[Explanation]:
    kind, side_by_side = maps[0][0].kind, len(maps) > 1
    canvas = _canvas(item.image, _LEAST_SIDE_WITH_CAPTION if side_by_side else 1)
    runs, pictures = [name for name, _ in models], []
    for (_, model), (found, prediction) in zip(models, maps, strict=True):
        picture, how = overlay(canvas, found.grid, found.limits), model.preprocessing
        if prediction.boxes:
            with open_raster(
                _source(item), intensity=how.intensity, channels=how.channels
            ) as raster:
                picture = with_boxes(picture, raster, prediction.boxes)
        pictures.append(picture)
    if kind == "relation" and point:
        pictures = [mark_point(picture, point) for picture in pictures]
    captions = [
        f"{prediction.label} {prediction.confidence:.0%}, {name}"
        for name, (_, prediction) in zip(_short_names(runs), maps, strict=True)
    ]
    page = sheet([list(zip(captions, pictures, strict=True))]) if side_by_side else pictures[0]
    target = item.save("compared" if side_by_side and kind != "relation" else kind, page)
    return [
        Explanation(
            item.path,
            str(target),
            run,
            prediction.label,
            prediction.confidence,
            each.kind,
            _peak(each.grid, item.size),
            each.grid.tolist(),
            prediction.boxes,
        )
        for run, (each, prediction) in zip(runs, maps, strict=True)
    ]


def _short_names(runs: list[str]) -> list[str]:
    names = [Path(run).name for run in runs]
    return names if len(set(names)) == len(names) else runs


def _canvas(image: Image.Image, least: int) -> Image.Image:
    longest = max(image.size)
    scale = min(max(longest, least), _LONGEST_SIDE) / longest
    return image.resize((max(1, round(scale * image.width)), max(1, round(scale * image.height))))


def _peak(grid: np.ndarray, size: tuple[int, int]) -> tuple[int, int]:
    row, column = np.unravel_index(grid.argmax(), grid.shape)
    return int((column + 0.5) * size[0] / grid.shape[1]), int((row + 0.5) * size[1] / len(grid))
