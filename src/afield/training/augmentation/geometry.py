"""Crops, zooms, flips and rotations, as one affine resampling of each image."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from afield.config.sizes import ImageSize, width_height
from afield.runtime.tensors import to_device
from afield.training.augmentation.batched import apply_to, between, log_between, per_image
from afield.training.augmentation.settings import MIN_AREA, AugmentSettings

_CROP_ATTEMPTS = 10
DRAWS = 4 + 2 * _CROP_ATTEMPTS + 2
_ASPECT = 4 / 3
_MOST_ZOOM_OUT, _MOST_ZOOM_IN = 3, 1.7
_MOST_TILT = math.radians(15)


def reframe(
    pixels: Tensor,
    aspects: np.ndarray,
    draws: np.ndarray,
    size: ImageSize,
    settings: AugmentSettings,
) -> Tensor:
    """Views of `pixels`, channels first and from 0 to 1. `draws` has a column for each image."""
    flip, turn, border, grey = draws[:4]
    width, height = width_height(size)
    shape = width / height
    if settings.camera:
        extent, centre, angle = _camera_frame(draws[4:], settings)
    else:
        extent, centre = random_crop(aspects / shape, draws[4:], settings.min_area)
        angle = np.zeros_like(flip)
    # A strip that is tilted far, or turned by a quarter, leaves its own frame.
    turns = 4 if width == height else 2
    angle = angle / max(shape, 1 / shape)
    angle = angle + settings.turn * math.tau / turns * np.floor(turns * turn)
    cos, sin, side = np.cos(angle), np.sin(angle), np.where(flip < settings.flip, -1, 1)
    # From a place in the view to one in the image, both from −1 to 1.
    linear = extent[:, None] * np.array([[cos * side, -sin / shape], [sin * side * shape, cos]])
    grid = _grid(np.concatenate([linear, centre[:, None]], axis=1).T, size, pixels.device)
    images = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    if not settings.camera:
        return _sample(images, grid).div_(255)

    # Beyond its border, an image is tiled, extended or filled with a grey.
    mirrors = np.array([settings.flip > 0, settings.flip > 0 and settings.turn])
    grid = apply_to(border < 0.5, grid, lambda part: _tile(part, mirrors))
    views = _sample_without_aliasing(images, grid, extent.max(axis=0) * images.shape[-1] / width)
    outside = grid.abs().amax(dim=-1).unsqueeze(1) > per_image(1 + 1e9 * (border < 0.75), views)
    return torch.where(outside, per_image(grey, views), views.div_(255))


def random_crop(
    aspects: np.ndarray, draws: np.ndarray, min_area: float
) -> tuple[np.ndarray, np.ndarray]:
    """torchvision's RandomResizedCrop: width and height as fractions, and the centre in −1 to 1."""
    if min_area == 1:
        return np.ones((2, len(aspects))), np.zeros((2, len(aspects)))
    area = between(draws[:_CROP_ATTEMPTS], min_area, 1)
    shape = log_between(draws[_CROP_ATTEMPTS:-2], 1 / _ASPECT, _ASPECT) / aspects
    attempts = np.sqrt([area * shape, area / shape])
    fits = (attempts <= 1).all(axis=0)
    first, found = attempts[:, fits.argmax(axis=0), range(len(aspects))], fits.any(axis=0)
    central = np.minimum(1, [_ASPECT / aspects, _ASPECT * aspects])
    extent = np.where(found, first, central)
    return extent, found * (1 - extent) * between(draws[-2:], -1, 1)


def _camera_frame(
    draws: np.ndarray, settings: AugmentSettings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Zoom in or out, stretch, shift and tilt: the view's extent, centre and angle."""
    strength = min(math.log(settings.min_area) / math.log(MIN_AREA), 1.5)
    out, zoom, stretch, tilts, tilt = draws[:5]
    zoom = np.where(out < 0.5, _MOST_ZOOM_OUT**zoom, _MOST_ZOOM_IN**-zoom)
    stretch = np.sqrt(log_between(stretch, 1 / _ASPECT, _ASPECT))
    extent = np.array([zoom * stretch, zoom / stretch]) ** strength
    # A crop leans to the centre, where the subject usually is.
    place = np.where(extent < 1, (draws[5:7] + draws[7:9]) / 2, draws[5:7])
    most_tilt = math.pi / 4 if settings.turn else _MOST_TILT * min(strength, 1)
    angle = (tilts < 0.5) * between(tilt, -most_tilt, most_tilt)
    return extent, (1 - extent) * between(place, -1, 1), angle


def _grid(maps: np.ndarray, size: ImageSize, device: torch.device) -> Tensor:
    """`F.affine_grid`, by sums: its matrix product is slow, and may be rounded to TF32."""
    across, down, offset = to_device(maps.astype(np.float32), device)[:, :, None, None].unbind(1)
    xs, ys = (torch.linspace(1 / n - 1, 1 - 1 / n, n, device=device) for n in width_height(size))
    return across * xs[:, None] + torch.addcmul(offset, down, ys[:, None, None])


def _tile(grid: Tensor, mirrors: np.ndarray) -> Tensor:
    """Fold places into the image. The copies are mirrored only along the axes that `mirrors`."""
    axes = [
        1 - ((places + 1) % 4 - 2).abs() if mirror else (places + 1) % 2 - 1
        for places, mirror in zip(grid.unbind(-1), mirrors, strict=True)
    ]
    return torch.stack(axes, dim=-1)


def _sample(images: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _sample_without_aliasing(images: Tensor, grid: Tensor, shrinking: np.ndarray) -> Tensor:
    """Each view is taken from the level of an image pyramid that is nearest to its own scale."""
    levels = np.log2(shrinking).round().clip(0, 2).astype(int)
    views = images.new_empty(len(images), 3, *grid.shape[1:3])
    for level in np.unique(levels).tolist():
        rows = to_device(np.flatnonzero(levels == level), images.device)
        part = images.index_select(0, rows)
        part = F.avg_pool2d(part, 2**level) if level else part
        views.index_copy_(0, rows, _sample(part, grid.index_select(0, rows)))
    return views
