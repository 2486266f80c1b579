"""Moving part of the way back to the starting weights.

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
    """Doubt counts for keeping: too much rewinding costs far more on unfamiliar data than too
    little does on familiar data, and few images cannot show the gain to be small.
    """
    gain = after - before + math.sqrt(before * (1 - before) / images)
    return min(
        1.0, max(settings.least_kept, settings.few_images / images, gain / settings.full_gain)
    )


def part_way(start: Tensors, end: Tensors, share: float) -> Tensors:
    return {
        name: torch.lerp(start[name].to(tensor), tensor, share)
        for name, tensor in end.items()
        if tensor.is_floating_point()
    }
