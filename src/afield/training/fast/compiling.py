"""`torch.compile` for a transformer's blocks: one graph serves them all, whatever a step draws.

Hooks around a block, where stylization works, stay outside the graph. A block with a hook at work
inside it, such as one that ATFS has drawn, runs as written for that pass.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.func import functional_call

from afield.errors import first_line
from afield.styles.probes import Probe

log = logging.getLogger(__name__)

_LEAST_CAPABILITY = (8, 0)  # Triton's.


def why_not_compilable(device: torch.device) -> str | None:
    """What `torch.compile` lacks on `device`, as far as that is known before it is tried."""
    if device.type != "cuda":
        return None
    if find_spec("triton") is None:
        return "Triton is not installed"
    if torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        return "Triton needs a GPU of compute capability 8.0 or later"
    return None


def compilable_blocks(model: nn.Module) -> list[Block]:
    """timm's plain transformer blocks."""
    return [each for each in model.modules() if type(each) is Block and "forward" not in vars(each)]


@contextmanager
def compiled_blocks(model: nn.Module, backend: Any = "inductor") -> Iterator[None]:
    """Within the context, the model's compilable blocks train compiled."""
    from torch._dynamo.eval_frame import remove_from_cache
    from torch._functorch import config

    graph, blocks = _Graph(backend), compilable_blocks(model)
    for block in blocks:
        block.forward = _Forward(block, graph)  # type: ignore[method-assign]
    try:
        # Left to the first backward pass, a failure to compile that could not be caught.
        with config.patch(force_non_lazy_backward_lowering=True):
            yield
    finally:
        for block in blocks:
            del block.forward
        remove_from_cache(_call)  # Or a sweep's runs would add up to torch's limit on graphs.


def _call(template: Block, tensors: dict[str, Tensor], args: Any, kwargs: Any) -> Tensor:
    return functional_call(template, tensors, args, kwargs)


class _Graph:
    def __init__(self, backend: Any) -> None:
        self.call = torch.compile(_call, backend=backend, dynamic=False)
        self.works = True


class _Forward:
    """The graph is traced on a copy without hooks, since it would not notice them come and go."""

    def __init__(self, block: Block, graph: _Graph) -> None:
        self.block, self.graph = block, graph
        self.parts = list(block.modules())[1:]
        self.template = _without_hooks(block)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        block = self.block
        if self.graph.works and torch.is_grad_enabled() and self._is_plain():
            tensors = dict(block.named_parameters()) | dict(block.named_buffers())
            try:
                return self.graph.call(self.template, tensors, args, kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.graph.works = False
                log.warning(
                    "torch.compile failed (%s). Training goes on without.", first_line(error)
                )
        return Block.forward(block, *args, **kwargs)

    def _is_plain(self) -> bool:
        return all(
            part.training and not part._forward_pre_hooks and not part._backward_hooks
            for part in self.parts
        ) and all(_is_idle(hook) for part in self.parts for hook in part._forward_hooks.values())


def _is_idle(hook: Any) -> bool:
    owner = getattr(hook, "__self__", None)
    return isinstance(owner, Probe) and not owner.armed


def _without_hooks(block: Block) -> Block:
    """It shares the block's tensors."""
    shared: dict[int, Any] = {id(each): each for each in (*block.parameters(), *block.buffers())}
    for part in block.modules():
        for name, hooks in vars(part).items():
            if name.endswith("_hooks") and isinstance(hooks, dict):
                shared[id(hooks)] = type(hooks)()
    return copy.deepcopy(block, shared).train()
