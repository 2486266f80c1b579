"""Which blocks and which tokens are stylized."""

import math

import numpy as np
from torch import Tensor

from afield.runtime.tensors import to_device


def eligible_blocks(depth: int) -> int:
    """How many blocks, from the first, may be stylized: 8 of 12, 9 of 14, and at least one."""
    return max(1, depth * 7 // 10)


def share_of(rate: float, count: int) -> int:
    """floor(rate × count), with 0.29 × 100 giving 29 despite binary rounding."""
    return math.floor(rate * count + 1e-9)


def random_tokens(rng: np.random.Generator, tokens: Tensor, rate: float) -> Tensor:
    """Indices of a share of each image's tokens, the class token among the candidates."""
    images, length = tokens.shape[:2]
    order = rng.permuted(np.tile(np.arange(length), (images, 1)), axis=1)
    return to_device(order[:, : share_of(rate, length)], tokens.device)


def split_by_score(scores: Tensor, prefix_tokens: int, rate: float) -> list[Tensor]:
    """Indices of the top-scoring share of each image's patches, and of its other patches."""
    ranked = scores[:, prefix_tokens:].argsort(dim=1, descending=True, stable=True) + prefix_tokens
    count = share_of(rate, ranked.shape[1])
    return [ranked[:, :count], ranked[:, count:]]
