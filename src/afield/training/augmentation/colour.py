"""Changes of brightness, contrast and colour, on images from 0 to 1. They work in place."""

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from afield.training.augmentation.batched import apply_to, between, log_between, per_image
from afield.training.augmentation.settings import HUE, JITTER, AugmentSettings

ORDER_DRAWS = 4  # The first draws order the changes, and are the same for a whole batch.
DRAWS = ORDER_DRAWS + 22


def jitter(images: Tensor, draws: np.ndarray, settings: AugmentSettings) -> Tensor:
    """torchvision's ColorJitter and RandomGrayscale. `draws` has a column for each image."""
    factors = between(draws[4:7], 1 - settings.jitter, 1 + settings.jitter)
    changes = [
        (adjust_brightness, factors[0], settings.jitter),
        (adjust_contrast, factors[1], settings.jitter),
        (adjust_saturation, factors[2], settings.jitter),
        (adjust_hue, between(draws[7], -settings.hue, settings.hue), settings.hue),
    ]
    for place in np.argsort(draws[:ORDER_DRAWS, 0]):
        change, amounts, strength = changes[place]
        images = change(images, amounts) if strength else images
    return apply_to(draws[8] < settings.grayscale, images, to_grey)


def relight(images: Tensor, draws: np.ndarray, settings: AugmentSettings) -> Tensor:
    """Saturation, stain, white balance, gamma and contrast, each in half of the images."""
    tone, tint = settings.jitter / JITTER, settings.hue / HUE
    chosen, amounts = draws[4:9] < 0.5, draws[9:]
    saturation = log_between(amounts[0], 0.4, 1.6) ** tone
    images = apply_to(chosen[0] & (tone > 0), images, adjust_saturation, saturation)
    mixing = np.eye(3) + 0.12 * tint * ndtri(amounts[1:10].clip(1e-3, 1 - 1e-3)).T.reshape(-1, 3, 3)
    images = apply_to(chosen[1] & (tint > 0), images, _restain, mixing)
    gains = np.exp(tint * chosen[2] * between(amounts[10:13], -0.2, 0.2))
    images.mul_(per_image(gains.T, images)).clamp_(1e-6, 1)
    gamma = log_between(amounts[13], 0.5, 2) ** tone
    images = apply_to(chosen[3] & (tone > 0), images, _gamma, gamma)
    contrast = log_between(amounts[14], 0.4, 1.5) ** (tone * chosen[4])
    offset = tone * chosen[4] * between(amounts[15], -0.15, 0.15)
    contrast, offset = per_image(np.stack([contrast, offset], axis=1), images).split(1, dim=1)
    mean = images.mean(dim=(1, 2, 3), keepdim=True)
    images.mul_(contrast).add_(mean * (1 - contrast) + offset).clamp_(0, 1)
    return apply_to(amounts[16] < settings.grayscale, images, to_grey)


def to_grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def adjust_brightness(images: Tensor, factors: np.ndarray) -> Tensor:
    return images.mul_(per_image(factors, images)).clamp_(0, 1)


def adjust_contrast(images: Tensor, factors: np.ndarray) -> Tensor:
    mean = to_grey(images.mean(dim=(2, 3), keepdim=True))
    return images.lerp_(mean, per_image(1 - factors, images)).clamp_(0, 1)


def adjust_saturation(images: Tensor, factors: np.ndarray) -> Tensor:
    return images.lerp_(to_grey(images), per_image(1 - factors, images)).clamp_(0, 1)


def adjust_hue(images: Tensor, turns: np.ndarray) -> Tensor:
    """The greatest and least channel keep their values. Hue is counted in sixths of the circle."""
    red, green, blue = images.split(1, dim=1)
    most = torch.maximum(torch.maximum(red, green), blue)
    chroma = most - torch.minimum(torch.minimum(red, green), blue)
    # The way round the hexagon from red, which is negative on the side of blue.
    hue = (green - red).add_(blue).sub_(most).div_(chroma.clamp(min=1e-6)).add_(2)
    hue.copysign_(green - blue)
    # Each channel is greatest within a sixth of its own hue, and least beyond two sixths.
    opposites = (6 * turns[:, None] - [0, 2, 4] + 3) % 6 - 3
    distance = torch.add(hue, per_image(opposites, images), out=images).abs_().sub_(3).abs_()
    return distance.sub_(2).clamp_(-1, 0).mul_(chroma).add_(most)


def _restain(images: Tensor, mixing: np.ndarray) -> Tensor:
    """Dyes mix linearly in optical density, and white stays white."""
    matrices = per_image(mixing, images).squeeze(-1)
    mixed = matrices @ images.mul_(0.98).add_(0.02).log_().flatten(2)
    return mixed.clamp_(max=0).exp_().view_as(images)


def _gamma(images: Tensor, gammas: np.ndarray) -> Tensor:
    return images.log_().mul_(per_image(gammas, images)).exp_()
