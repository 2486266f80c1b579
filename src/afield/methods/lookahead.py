"""First-order meta-learning: losses at the weights that one step would lead to."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.func import functional_call

from afield.methods.contract import Task
from afield.methods.gradients import gradients_of, with_gradients

# What one step takes from a weight, given the weight and its gradient.
Step = Callable[[Tensor, Tensor], Tensor]
_ADAM_EPSILON = 1e-8


def adam_step(task: Task) -> Step:
    """The first step of a new Adam, at the run's rate and decay."""

    def step(weight: Tensor, gradient: Tensor) -> Tensor:
        pull = gradient + task.weight_decay * weight
        return task.lr * pull / (pull.abs() + _ADAM_EPSILON)

    return step


class Lookahead:
    """`modules` as they would be after one `step` on `loss`.

    The step is a constant to autograd, so a gradient taken there lands on the real weights.

    Attributes:
        stand_in: `loss` with its gradient already computed, which spares a second backward pass.
    """

    def __init__(self, modules: Sequence[nn.Module], loss: Tensor, step: Step) -> None:
        gradients = gradients_of(loss, *modules)
        self.stand_in = with_gradients(loss, gradients)
        self._moved = {w: w - step(w.detach(), gradient) for w, gradient in gradients.items()}

    def __call__(self, module: nn.Module, inputs: Tensor) -> Tensor:
        """`module(inputs)` at the moved weights."""
        moved = {name: self._moved[p] for name, p in module.named_parameters() if p in self._moved}
        return functional_call(module, moved, (inputs,))
