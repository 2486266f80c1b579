"""Maximum mean discrepancy (Li et al., 2018), in DomainBed's form.

loss = mean_i L_i + γ · mean_{i<j} (mean k_ii + mean k_jj − 2 mean k_ij)
k(a, b) = Σ_g exp(−g |a − b|²),  g = 0.001, 0.01, …, 1000
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from afield.methods.alignment import Alignment
from afield.methods.contract import Needs

BANDWIDTHS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)


class MMD(Alignment):
    needs = Needs(by_domain=True)

    @staticmethod
    def distance(first: Tensor, second: Tensor) -> Tensor:
        return gaussian_mmd(first, second, BANDWIDTHS)


def gaussian_mmd(first: Tensor, second: Tensor, bandwidths: Sequence[float]) -> Tensor:
    """The biased squared MMD between two sets of rows, under a sum of Gaussian kernels."""
    within = _mean_kernel(first, first, bandwidths) + _mean_kernel(second, second, bandwidths)
    return within - 2 * _mean_kernel(first, second, bandwidths)


def _mean_kernel(first: Tensor, second: Tensor, bandwidths: Sequence[float]) -> Tensor:
    # Differences, not |a|² + |b|² − 2ab, whose rounding the narrow kernels would magnify.
    squared = (first.unsqueeze(1) - second).square().sum(dim=-1, keepdim=True)
    return torch.cat([-g * squared for g in bandwidths], dim=-1).exp().sum(dim=-1).mean()
