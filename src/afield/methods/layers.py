"""Small modules that several methods use."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(
    *widths: int, activation: Callable[[], nn.Module] = nn.ReLU, dropout: float = 0.0
) -> nn.Sequential:
    """Linear layers of these widths, with dropout and the activation after all but the last."""
    hidden = [
        layer
        for sizes in pairwise(widths[:-1])
        for layer in (nn.Linear(*sizes), nn.Dropout(dropout), activation())
    ]
    return nn.Sequential(*hidden, nn.Linear(widths[-2], widths[-1]))


class Frozen(nn.Module):
    """A copy of `module` as it is now, which never trains.

    It stays in evaluation mode, so it has no dropout, stylization or new batch statistics.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = copy.deepcopy(module).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Frozen":
        return super().train(False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.module(inputs)


def as_matrix(head: nn.Linear) -> Tensor:
    """A copy of a head's weights with its bias as the last column, for features `with_ones`."""
    return torch.cat([head.weight, head.bias[:, None]], dim=1).detach()


def with_ones(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=1.0)


def head_gradient(matrix: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """The gradient of a linear head's mean cross-entropy. Leading dimensions are other heads."""
    residuals = (features @ matrix.mT).softmax(dim=-1) - F.one_hot(labels, matrix.shape[-2])
    return residuals.mT @ features / labels.shape[-1]
