"""SAND-mask (Shahtalebi et al., 2021): AND-mask with  m = max(0, tanh(k (c − τ) / v)).

v is the unbiased variance of the g_i. τ is 0.5 by default: c never exceeds 1, so DomainBed's
default of 1 masks every gradient.
"""

from torch import Tensor

from afield.config.options import setting
from afield.methods.andmask import ANDMask


class SANDMask(ANDMask):
    class Settings:
        tau: float = setting(
            0.5, "Agreement to exceed, τ", at_least=0, below=1, search=lambda r: r.uniform(0, 1)
        )
        k: float = setting(
            10.0, "Steepness of the mask", above=0, search=lambda r: 10 ** r.uniform(-3, 5)
        )

    def mask(self, agreement: Tensor, gradients: Tensor) -> Tensor:
        variance = (gradients - gradients.mean(dim=0)).square().sum(dim=0) / (len(gradients) - 1)
        slope = self.settings.k * (agreement - self.settings.tau) / variance
        return slope.nan_to_num(0).tanh().relu()
