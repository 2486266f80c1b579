"""WiSE-FT (Wortsman et al., 2022), with the interpolation weight chosen on source validation.

Fine-tuning learns the sources and forgets some of what pretraining knew of other domains. Where it
gains little on source validation, the pretrained features suited the data, so little is kept.
"""

import math
from dataclasses import dataclass

import torch

from afield.training.averaging import Tensors
from afield.training.settings import RewindSettings


@dataclass(frozen=True)
class Start:
    """The weights before the first step, with the fitted head, and their validation accuracy."""

    weights: Tensors
    accuracy: float


def kept_share(settings: RewindSettings, before: float, after: float, images: int) -> float:
    """The share of the tuned weights, from the validation accuracy `before` and `after` tuning.

    One standard error is added to the gain, so that a small validation set favours the tuned
    weights: keeping too little costs far more on unfamiliar data than too much does on familiar.
    """
    gain = after - before + math.sqrt(before * (1 - before) / images)
    return min(
        1.0, max(settings.least_kept, settings.few_images / images, gain / settings.full_gain)
    )


def interpolate(start: Tensors, end: Tensors, share: float) -> Tensors:
    return {
        name: torch.lerp(start[name].to(tensor), tensor, share)
        for name, tensor in end.items()
        if tensor.is_floating_point()
    }
