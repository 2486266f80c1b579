"""The augmentation of `data.augment`, on a whole batch at once and without waiting for it."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from afield.data.loading.augment import Changes, reachable_box
from afield.runtime.tensors import to_device

# Brightness, contrast, saturation and greying are all blends of an image, its grey version and its
# mean grey. So any order of them is a row of weights for each place before and after the hue.
_BEFORE_HUE, _AFTER_HUE = 3, 4
_UNCHANGED, _GREYED = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0)


def augment_batch(pixels: Tensor, changes: Sequence[Changes], size: int, min_area: float) -> Tensor:
    """From `CatalogueReader.squeezed`'s bytes to batch × 3 × size × size in 0 to 1."""
    numbers = np.array([_numbers(each, min_area) for each in changes], np.float32)
    plan = to_device(numbers, pixels.device)
    warps, turns, blends = plan[:, :6].view(-1, 2, 3), plan[:, 6], plan[:, 7:].unflatten(1, (-1, 3))
    images = F.grid_sample(
        pixels.permute(0, 3, 1, 2).float().div_(255).contiguous(),
        F.affine_grid(warps, [len(warps), 3, size, size], align_corners=False),
        padding_mode="border",
        align_corners=False,
    )
    for place, weights in enumerate(blends.unbind(1)):
        if place == _BEFORE_HUE:
            images = _turn_hue(images, turns)
        images = _blend(images, weights)
    return images


def _numbers(changes: Changes, min_area: float) -> list[float]:
    x, y, far_x, far_y = reachable_box(*changes.whole, min_area)
    width, height = far_x - x, far_y - y
    left, top, right, bottom = changes.box
    across = (right - left) / width * (-1 if changes.flip else 1)
    warp = [across, 0, (left + right - 2 * x) / width - 1]
    warp += [0, (bottom - top) / height, (top + bottom - 2 * y) / height - 1]
    blends: list[tuple[float, float, float]] = []
    turn = 0.0
    for name, amount in changes.colours:
        if name == "hue":
            turn = amount
            blends += [_UNCHANGED] * (_BEFORE_HUE - len(blends))
        else:
            rest = 1 - amount
            blends.append((amount, rest * (name == "saturation"), rest * (name == "contrast")))
    blends += [_GREYED] * changes.grey
    blends += [_UNCHANGED] * (_BEFORE_HUE + _AFTER_HUE - len(blends))
    return [*warp, turn, *(weight for blend in blends for weight in blend)]


def _blend(images: Tensor, weights: Tensor) -> Tensor:
    own, of_grey, of_mean = weights.view(-1, 3, 1, 1).split(1, dim=1)
    red, green, blue = images.split(1, dim=1)
    grey = (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    other = torch.addcmul(of_mean * grey.mean(dim=(2, 3), keepdim=True), of_grey, grey)
    return torch.addcmul(other, own, images).clamp_(0, 1)


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Hue is counted in sixths of the circle. The greatest and least channel keep their values."""
    red, green, blue = images.split(1, dim=1)
    least, most = images.aminmax(dim=1, keepdim=True)
    chroma = most - least
    hue = torch.where(
        most == red,
        green - blue,
        torch.where(most == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / chroma.clamp(min=1e-6)
    phases = torch.arange(5, 0, -2, device=images.device).view(3, 1, 1)
    angle = (hue + 6 * turns.view(-1, 1, 1, 1) + phases).remainder_(6)
    return most - chroma * torch.minimum(angle, 4 - angle).clamp_(0, 1)
