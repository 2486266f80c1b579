"""Running means of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]


def trainable(model: nn.Module) -> Tensors:
    """The live parameters that training moves."""
    return {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}


def changing(model: nn.Module) -> Tensors:
    """The live tensors that training changes: those parameters, and the stored buffers."""
    stored = model.state_dict().keys()
    return trainable(model) | {name: each for name, each in model.named_buffers() if name in stored}


def snapshot(tensors: Tensors) -> Tensors:
    """A copy in main memory."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


@contextmanager
def swapped_in(model: nn.Module, tensors: Tensors) -> Iterator[None]:
    """Give `model` these weights for the length of the block."""
    live = model.state_dict()
    kept = {name: live[name].clone() for name in tensors}
    model.load_state_dict(tensors, strict=False)
    try:
        yield
    finally:
        model.load_state_dict(kept, strict=False)


@dataclass
class RunningMean:
    """The mean of all that was added. With a `decay` it turns exponential as the count grows."""

    decay: float = 1.0
    count: int = 0
    mean: Tensors = field(default_factory=dict)

    @torch.no_grad()
    def add(self, tensors: Tensors) -> None:
        self.count += 1
        weight = max(1 / self.count, 1 - self.decay)
        means, newest = [], []
        for name, tensor in tensors.items():
            if self.count == 1 or not tensor.is_floating_point():
                self.mean[name] = tensor.clone()
                continue
            if self.mean[name].device != tensor.device:  # It came from a checkpoint.
                self.mean[name] = self.mean[name].to(tensor.device)
            means.append(self.mean[name])
            newest.append(tensor)
        if means:
            torch._foreach_lerp_(means, newest, weight)
