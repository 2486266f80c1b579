"""Batch-norm statistics for averaged weights, which never ran as a network."""

from collections.abc import Iterable

import torch
from torch import nn

from afield.methods.contract import Batch, Method


@torch.no_grad()
def estimate_batch_norm(method: Method, batches: Iterable[Batch]) -> None:
    """Set each unfrozen layer's statistics to their mean over `batches`."""
    method.train()
    momenta = {
        module: module.momentum
        for module in method.modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
    }
    if not momenta:
        return
    ran: list[bool] = []
    hooks = [norm.register_forward_hook(lambda *_: ran.append(True)) for norm in momenta]
    for count, batch in enumerate(batches, start=1):
        for norm in momenta:
            norm.momentum = 1 / count
        method(batch.images)
        if not ran:  # They all belong to modules that only training uses.
            break
    for hook in hooks:
        hook.remove()
    for norm, momentum in momenta.items():
        norm.momentum = momentum
