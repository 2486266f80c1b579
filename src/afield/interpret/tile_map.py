"""A tiled model's prediction for one image, with the probability of every tile."""

from typing import Any

import numpy as np

from afield.data.images.raster import stated_geometry
from afield.data.images.read import UnreadableImageError
from afield.data.images.tiles import tile_boxes
from afield.inference.prediction import Prediction
from afield.inference.predictor import Output, Predictor
from afield.inference.tiled import TiledImage, score_tiles
from afield.interpret.maps import Map


def tile_map(model: Predictor, source: Any) -> tuple[Map, Prediction]:
    """The map is of the predicted class or, for the background, of the likeliest other one.

    Empty tiles are 0.
    """
    pooling = model.metadata.pooling
    assert pooling is not None
    image = TiledImage(source, pooling.tiling, model.preprocessing)
    ((_, tiles),) = score_tiles(model, [(None, image)], cached=True)
    if isinstance(tiles, UnreadableImageError):
        raise tiles
    prediction = model.decide(Output(None, *tiles.pooled(pooling)))
    sought = [name for name in model.classes if name not in pooling.background] or model.classes
    label = prediction.label
    label = label if label in sought else max(sought, key=prediction.probabilities.__getitem__)
    every = np.array(tile_boxes(tiles.size, pooling.tiling, stated_geometry(source)[1]))
    xs, ys = np.unique(every[:, 0]), np.unique(every[:, 1])
    grid = np.zeros((len(ys), len(xs)))
    places = np.searchsorted(ys, tiles.boxes[:, 1]), np.searchsorted(xs, tiles.boxes[:, 0])
    grid[places] = model.target.probabilities(tiles.logits)[:, model.classes.index(label)]
    return Map("tiles", grid, (0, 1)), prediction
