"""Which blocks and which tokens are stylized, by draws that activation checkpointing repeats.

A checkpointed block runs a second time, alone, with torch's generator rewound. So each block
takes a ticket from that generator and derives its draws from the ticket. Only the choice of
blocks spans the whole pass; it is remembered under the tickets of that pass.
"""

import math

import numpy as np
import torch
from torch import Tensor

from afield.runtime.tensors import to_device

# Enough for hundreds of forward passes that all wait for one backward pass.
_REMEMBERED_TICKETS = 8192


def eligible_blocks(depth: int) -> int:
    """How many blocks, from the first, may be stylized: 8 of 12, 9 of 14, and at least one."""
    return max(1, depth * 7 // 10)


def fraction_of(rate: float, count: int) -> int:
    """floor(rate × count), with 0.29 × 100 giving 29 despite binary rounding."""
    return math.floor(rate * count + 1e-9)


def random_tokens(rng: np.random.Generator, tokens: Tensor, rate: float) -> Tensor:
    """Indices of a fraction of each image's tokens, the class token among the candidates."""
    images, length = tokens.shape[:2]
    order = rng.permuted(np.tile(np.arange(length), (images, 1)), axis=1)
    return to_device(order[:, : fraction_of(rate, length)], tokens.device)


def split_by_score(scores: Tensor, prefix_tokens: int, rate: float) -> list[Tensor]:
    """Indices of the top-scoring fraction of each image's patches, and of its other patches."""
    ranked = scores[:, prefix_tokens:].argsort(dim=1, descending=True, stable=True) + prefix_tokens
    count = fraction_of(rate, ranked.shape[1])
    return [ranked[:, :count], ranked[:, count:]]


def take_ticket() -> int:
    """A seed from torch's CPU generator, so that `torch.manual_seed` governs stylization."""
    return int(torch.randint(2**62, (), device="cpu"))


class BlockLottery:
    """Chooses `count` distinct blocks out of `eligible` for each forward pass."""

    def __init__(self, count: int, eligible: int) -> None:
        self.count, self.eligible = count, eligible
        self._chosen: frozenset[int] = frozenset()
        self._last_block = eligible
        self._chosen_by_ticket: dict[tuple[int, int], frozenset[int]] = {}

    def is_chosen(self, block: int, ticket: int) -> bool:
        """Whether `block`, which is about to run, is stylized in this pass."""
        if (remembered := self._chosen_by_ticket.get((block, ticket))) is not None:
            self._chosen = remembered
        elif block <= self._last_block:
            rng = np.random.default_rng([ticket, 1])
            self._chosen = frozenset(rng.permutation(self.eligible)[: self.count].tolist())
        self._last_block = block
        self._chosen_by_ticket[block, ticket] = self._chosen
        if len(self._chosen_by_ticket) > _REMEMBERED_TICKETS:
            del self._chosen_by_ticket[next(iter(self._chosen_by_ticket))]
        return block in self._chosen
