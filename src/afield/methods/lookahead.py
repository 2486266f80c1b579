"""First-order meta-learning: losses at the weights that one step would lead to."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call

from afield.methods.contract import Task

_ADAM_EPSILON = 1e-8


class Lookahead:
    """`modules` as they would be after one step of a new Adam on `loss`.

    The step is a constant to autograd, so a gradient taken there lands on the real weights.

    Attributes:
        stand_in: A scalar with the gradient of `loss`, which spares a second backward pass.
    """

    def __init__(self, modules: Sequence[nn.Module], loss: Tensor, task: Task) -> None:
        weights = [each for each in nn.ModuleList(modules).parameters() if each.requires_grad]
        self.stand_in = loss.new_zeros(())
        self._moved: dict[Tensor, Tensor] = {}
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is not None:
                self.stand_in = self.stand_in + (weight * gradient).sum()
                pull = gradient + task.weight_decay * weight.detach()
                self._moved[weight] = weight - task.lr * pull / (pull.abs() + _ADAM_EPSILON)

    def __call__(self, module: nn.Module, inputs: Tensor) -> Tensor:
        """`module(inputs)` at the moved weights."""
        moved = {name: self._moved[p] for name, p in module.named_parameters() if p in self._moved}
        return functional_call(module, moved, (inputs,))
