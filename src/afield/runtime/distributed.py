"""The device of a piece of work, and the processes that share it under torchrun."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from afield.errors import AfieldError
from afield.progress import Progress

Value = TypeVar("Value")

# The others wait while the first process checks a large data set or downloads weights.
_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class Distributed:
    """This process's rank, and the world size."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only rank 0 writes files and prints."""
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's `value`, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_main(self, action: Callable[[], Value]) -> Value:
        """Run `action` on rank 0, and broadcast its result or its error."""
        if self.size == 1:
            return action()
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action()
            except AfieldError as error:
                outcome = AfieldError(str(error))
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, AfieldError):
            raise outcome
        return outcome

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one exchange."""
        if self.size == 1 or not tensors:
            return
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.all_reduce(joined)
        means = (joined / self.size).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """A parameter that no process used keeps no gradient, as it would in a single process."""
        if self.size == 1:
            return
        used = parameters[0].new_tensor([each.grad is not None for each in parameters])
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        self.average([used, *gradients])
        for parameter, gradient, is_used in zip(parameters, gradients, used.tolist(), strict=True):
            parameter.grad = gradient if is_used else None

    @contextmanager
    def sharing_buffers(self, model: nn.Module) -> Iterator[None]:
        """Average what the block does to buffers. Those it leaves alone keep every bit."""
        if self.size == 1:
            yield
            return
        before = [each.clone() for each in model.buffers() if each.is_floating_point()]
        yield
        buffers = [each for each in model.buffers() if each.is_floating_point()]
        changes = [now - then for now, then in zip(buffers, before, strict=True)]
        self.average(changes)
        for buffer, then, change in zip(buffers, before, changes, strict=True):
            buffer.copy_(then + change)


def backend_for(device: torch.device) -> str:
    """NCCL between GPUs, where PyTorch has it: on Windows it does not."""
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


@contextmanager
def init_distributed(device: torch.device) -> Iterator[tuple[Distributed, torch.device]]:
    """Join the processes that torchrun started, if it did. Each takes a GPU of its own."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield Distributed(), device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= torch.cuda.device_count():
            raise AfieldError(
                f"torchrun started more processes than the {torch.cuda.device_count()} GPU(s) "
                "here. Use --nproc-per-node gpu."
            )
        torch.cuda.set_device(device)
    if started_here := not dist.is_initialized():
        dist.init_process_group(backend_for(device), timeout=_TIMEOUT)
    try:
        yield Distributed(dist.get_rank(), dist.get_world_size()), device
    finally:
        if started_here:
            dist.destroy_process_group()


@dataclass(frozen=True)
class Runtime:
    """Where work runs. `workers` is the number of decoding threads; None chooses it."""

    device: torch.device
    progress: Progress = field(default_factory=Progress)
    distributed: Distributed = field(default_factory=Distributed)
    workers: int | None = None
