"""One optimizer for each of a method's parameter groups, and applying an update with it."""

import math
import re
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from statistics import median
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from afield.errors import AfieldError, listing, unknown_name
from afield.methods.contract import Group, Method, Update
from afield.models.backbone import Backbone
from afield.runtime.distributed import Distributed
from afield.training.settings import OptimSettings

_RELATIVE_RATE, _MOST_RATE, _RATE_FROM_SCRATCH = 2e-3, 1e-4, 5e-5


def default_rate(backbone: Backbone) -> float:
    """A learning rate in proportion to the pretrained weights that train, to one digit.

    Adam moves each weight by about the rate, and pretrained weights differ tenfold in size. The cap
    is for CNNs: with all layers training and batch norm frozen, a ResNet at 5e-4 hardly learns.
    """
    sizes = [
        each.detach().square().mean().sqrt().item()
        for name, each in backbone.network.named_parameters()
        if each.requires_grad and each.squeeze().ndim > 1 and name not in backbone.fresh
    ]
    if not any(sizes):
        return _RATE_FROM_SCRATCH
    return min(float(f"{_RELATIVE_RATE * median(sizes):.0e}"), _MOST_RATE)


def rate_factor(settings: OptimSettings, step: int, steps: int) -> float:
    """The fraction of the learning rate that applies at `step`, counted from 0."""
    warmup = math.ceil(settings.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return 0.1 if settings.schedule == "step" and step >= 0.8 * steps else 1.0


def fresh_parameters(method: Method, head_is_fitted: bool) -> set[nn.Parameter]:
    """The parameters that start at random, and so may want a higher learning rate."""
    settled = set(method.head.parameters()) if head_is_fitted else set()
    for module in method.modules():
        if isinstance(module, Backbone):
            named = module.network.named_parameters()
            settled |= {parameter for name, parameter in named if name not in module.fresh}
    return set(method.parameters()) - settled


def attention_for(method: Method) -> AbstractContextManager[Any]:
    """The attention kernels for a training step. The fused ones have no second derivative."""
    return sdpa_kernel(SDPBackend.MATH) if method.needs.second_order else nullcontext()


class Optimizers:
    """A method's optimizers, with gradient scaling, clipping and the learning-rate schedule."""

    def __init__(
        self,
        method: Method,
        settings: OptimSettings,
        fresh: Collection[nn.Parameter] = frozenset(),
        distributed: Distributed | None = None,
    ) -> None:
        self.settings, self.distributed = settings, distributed or Distributed()
        # float16 would round small gradients to zero. A step whose scaled ones overflow is skipped.
        self._scaler = torch.amp.GradScaler(
            next(method.parameters()).device.type,
            init_scale=2.0**12,
            enabled=method.backbone.autocast_dtype == torch.float16,
        )
        self._parameters: dict[str, list[nn.Parameter]] = {}
        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        for name, group in method.groups().items():
            parameters = nn.ModuleList(group.modules).parameters()
            self._parameters[name] = [each for each in parameters if each.requires_grad]
            if self._parameters[name]:
                self._optimizers[name] = self._create(group, self._parameters[name], fresh)

    def set_step(self, step: int, steps: int) -> None:
        factor = rate_factor(self.settings, step, steps)
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = factor * group["full_lr"]

    def apply(self, update: Update) -> None:
        names = (update.moves,) if isinstance(update.moves, str) else update.moves
        for name in names:
            if name not in self._parameters:
                raise unknown_name("parameter group", name, self._parameters)
        parameters = list(dict.fromkeys(p for name in names for p in self._parameters[name]))
        if not parameters:  # All frozen.
            return
        optimizers = [self._optimizers[name] for name in names if name in self._optimizers]
        for optimizer in optimizers if update.reset_optimizer else ():
            optimizer.state.clear()
        try:
            self._scaler.scale(update.loss).backward(inputs=parameters)
        except RuntimeError as error:
            if not re.search("derivative for .*attention.* is not implemented", str(error)):
                raise
            raise AfieldError(
                "The method's loss needs second derivatives, which fused attention lacks. Give "
                "its class `needs = afield.Needs(second_order=True)`."
            ) from error
        if update.accumulate:
            return
        self.distributed.average_gradients(parameters)
        if self._scaler.is_enabled():
            optimizers = self._unscale(names, parameters)
        if self.settings.clip:
            nn.utils.clip_grad_norm_(parameters, self.settings.clip)
        for optimizer in optimizers:
            self._scaler.step(optimizer)
        if optimizers:
            self._scaler.update()
        for parameter in parameters:
            parameter.grad = None

    @property
    def loss_scale(self) -> dict[str, Any]:
        """Empty but in float16."""
        return self._scaler.state_dict()

    @loss_scale.setter
    def loss_scale(self, state: dict[str, Any]) -> None:
        if state:
            self._scaler.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return {name: each.state_dict()["state"] for name, each in self._optimizers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The groups come from the settings again, so that a run may resume on another device.
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state[name]})

    def _unscale(
        self, names: Sequence[str], parameters: list[nn.Parameter]
    ) -> list[torch.optim.Optimizer]:
        """Give the gradients their true size, and return the optimizers that have any."""
        if sum(len(self._parameters[name]) for name in names) > len(parameters):
            raise AfieldError(
                f"In float16, groups that move together ({listing(names)}) must not overlap. "
                "Use --set train.precision=float32."
            )
        used = [n for n in names if any(each.grad is not None for each in self._parameters[n])]
        for name in used:
            self._scaler.unscale_(self._optimizers[name])
        return [self._optimizers[name] for name in used]

    def _create(
        self, group: Group, parameters: list[nn.Parameter], fresh: Collection[nn.Parameter]
    ) -> torch.optim.Optimizer:
        settings = self.settings
        decay = settings.weight_decay if group.weight_decay is None else group.weight_decay
        alike: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in parameters:
            rates = (
                group.lr,
                settings.fresh_lr if parameter in fresh else None,
                settings.lr,
                _RATE_FROM_SCRATCH,
            )
            rate = next(rate for rate in rates if rate is not None)
            decays = settings.decay_vectors or parameter.squeeze().ndim > 1
            alike.setdefault((rate, decay if decays else 0.0), []).append(parameter)
        groups = [
            {"params": members, "lr": rate, "full_lr": rate, "weight_decay": decay}
            for (rate, decay), members in alike.items()
        ]
        if group.plain_sgd:
            return torch.optim.SGD(groups)
        if settings.name == "sgd":
            return torch.optim.SGD(groups, momentum=settings.momentum)
        adam = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        fused = parameters[0].device.type in ("cpu", "cuda")
        return adam(groups, betas=group.betas or (0.9, 0.999), fused=fused)
