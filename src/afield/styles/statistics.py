"""The mathematics of stylization, on tokens of shape batch × tokens × channels.

    φ(x) = (α σ + (1 − α) σ̃) · (x − μ) / σ + α μ + (1 − α) μ̃

μ and σ are taken over the tokens, per image and channel, and the tilde marks the partner image
(Noori et al., "TFS-ViT: Token-Level Feature Stylization for Domain Generalization").
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from afield.runtime.tensors import to_device

EPSILON = 1e-6
_whole_batch: ContextVar[int] = ContextVar("whole batch", default=0)


@contextmanager
def slices_of(images: int) -> Iterator[None]:
    """Context in which each batch is a random micro-batch of one with this many images."""
    token = _whole_batch.set(images)
    try:
        yield
    finally:
        _whole_batch.reset(token)


@dataclass(frozen=True)
class Pairing:
    """For each image, the index of its partner and α, the weight of its own style."""

    partner: Tensor
    own_weight: Tensor

    @classmethod
    def draw(
        cls, rng: np.random.Generator, images: int, beta: float, device: torch.device
    ) -> "Pairing":
        if 1 < images < (whole := _whole_batch.get()):
            # An image must be its own partner as seldom as in the whole batch.
            ahead = rng.integers(1, images, images) * (rng.random(images) >= 1 / whole)
            partner = (np.arange(images) + ahead) % images
        else:
            partner = rng.permutation(images)
        own_weight = rng.beta(beta, beta, images).astype(np.float32)
        return cls(to_device(partner, device), to_device(own_weight, device))


def mix_styles(tokens: Tensor, pairing: Pairing, mask: Tensor | None = None) -> Tensor:
    """φ(tokens), or only where `mask` is 1. The statistics are constants, and at least float32."""
    x = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
    with torch.no_grad():
        mean = x.mean(dim=1, keepdim=True)
    centred = x - mean
    with torch.no_grad():
        variance = centred.square().sum(dim=1, keepdim=True) / max(x.shape[1] - 1, 1)
        deviation = (variance + EPSILON).sqrt()
        borrowed = 1 - pairing.own_weight.view(-1, 1, 1)
        gain = borrowed * (deviation[pairing.partner] / deviation - 1)
        shift = borrowed * (mean[pairing.partner] - mean)
    # As a correction to x, so that α = 1 and being one's own partner change nothing.
    correction = torch.addcmul(shift, centred, gain)
    return (x + correction if mask is None else x.addcmul(mask, correction)).to(tokens.dtype)


def stylize_tokens(tokens: Tensor, pairing: Pairing, chosen: Tensor) -> Tensor:
    """Replace the tokens at `chosen` (batch × count indices) by their rows of φ(tokens)."""
    mask = torch.zeros(tokens.shape[:2], device=tokens.device).scatter_(1, chosen, 1.0)
    return mix_styles(tokens, pairing, mask.unsqueeze(-1))


def stylize_regions(tokens: Tensor, pairing: Pairing, regions: list[Tensor]) -> Tensor:
    """Stylize each region (batch × count indices) by its own statistics and the partner's."""
    for region in regions:
        # A single token has no spread: φ would swap its content, not its style.
        if region.shape[1] > 1:
            rows = region.unsqueeze(-1).expand(-1, -1, tokens.shape[-1])
            tokens = tokens.scatter(1, rows, mix_styles(tokens.gather(1, rows), pairing))
    return tokens
