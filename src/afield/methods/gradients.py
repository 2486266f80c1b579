"""Taking, setting and scaling gradients."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def gradients_of(loss: Tensor, *modules: nn.Module, **options: Any) -> dict[Tensor, Tensor]:
    """The gradient for each trainable parameter that `loss` depends on, by parameter."""
    weights = [each for each in nn.ModuleList(modules).parameters() if each.requires_grad]
    found = torch.autograd.grad(loss, weights, allow_unused=True, **options) if weights else ()
    return {weight: each for weight, each in zip(weights, found, strict=True) if each is not None}


def with_gradients(value: Tensor, gradients: Mapping[Tensor, Tensor]) -> Tensor:
    """A scalar equal to `value`, whose gradient for each parameter is the stated one."""
    return _Stated.apply(value.detach(), list(gradients.values()), *gradients)


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """The identity, with its gradient multiplied by `factor`. A negative one reverses it."""
    return tensor.detach() + factor * (tensor - tensor.detach())


class _Stated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(scale * gradient for gradient in context.gradients)
