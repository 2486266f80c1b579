"""MixStyle (Zhou et al., 2021): φ of `statistics` on the places of a CNN's early feature maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from afield.styles.choice import take_ticket
from afield.styles.statistics import Pairing, mix_styles


class MixStyle:
    """A forward hook that, in training, stylizes a stage's output with the given probability."""

    def __init__(self, probability: float, beta: float) -> None:
        self.probability, self.beta = probability, beta

    def attach(self, stages: Sequence[nn.Module]) -> list[RemovableHandle]:
        return [stage.register_forward_hook(self) for stage in stages]

    def __call__(self, stage: nn.Module, inputs: Any, maps: Tensor) -> Tensor | None:
        if not stage.training or self.probability == 0 or maps[0, 0].numel() < 2:
            return None
        rng = np.random.default_rng(take_ticket())
        if rng.random() >= self.probability:
            return None
        pairing = Pairing.draw(rng, len(maps), self.beta, maps.device)
        return mix_styles(maps.flatten(2).mT, pairing).mT.reshape(maps.shape)
