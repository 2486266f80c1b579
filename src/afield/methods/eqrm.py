"""Empirical quantile risk minimisation (Eastwood et al., 2022).

ERM until step T. Then a new optimizer with a rate of its own minimises the α-quantile of the
equal mixture of N(L_i, h²), where h = 1.06 · (the unbiased deviation of the L_i) · M^−0.2.

The gradient is the quantile's own. DomainBed's reaches only the lowest and the highest L_i.
"""

import math
from collections.abc import Iterator, Mapping
from statistics import NormalDist

import torch
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import MAIN, Batch, Group, Method, Needs, Update
from afield.methods.milestones import milestone, step_of

_BISECTIONS = 32
_LEAST_VARIANCE = 1e-12


class EQRM(Method):
    class Settings:
        eqrm_quantile: float = setting(
            0.75, "The quantile, α", above=0, below=1, search=lambda r: r.uniform(0.5, 0.99)
        )
        eqrm_burnin_iters: int | None = milestone(
            2500, "Steps of ERM, T", search=lambda r: int(10 ** r.uniform(2.5, 3.5))
        )
        eqrm_lr: float = setting(
            1e-6, "Learning rate from T on", at_least=0, search=lambda r: 10 ** r.uniform(-7, -5)
        )

    needs = Needs(sources=2, by_domain=True)

    def groups(self) -> Mapping[str, Group]:
        return {MAIN: Group([self]), "quantile": Group([self], self.settings.eqrm_lr)}

    multi_label = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        losses = batch.losses_by_domain(self(batch.images))
        risk = losses.mean()
        if batch.step < step_of(self, "eqrm_burnin_iters"):
            yield Update(risk, {"loss": risk, "risk": risk})
        else:
            loss = smoothed_quantile(losses, self.settings.eqrm_quantile)
            yield Update(loss, {"loss": loss, "risk": risk}, moves="quantile")


def smoothed_quantile(losses: Tensor, level: float) -> Tensor:
    bandwidth = 1.06 * (losses.var() + _LEAST_VARIANCE).sqrt() * len(losses) ** -0.2
    centres = (losses - losses.mean()) / bandwidth
    with torch.no_grad():
        low, high = (end + NormalDist().inv_cdf(level) for end in centres.aminmax())
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            below = torch.special.ndtr(middle - centres).mean() < level
            low, high = middle.where(below, low), high.where(below, middle)
        density = (-(middle - centres).square() / 2).exp().mean() / math.sqrt(2 * math.pi)
    # By the implicit function theorem, the quantile moves by −(the change in mass) / density.
    mass = torch.special.ndtr(middle - centres).mean()
    return losses.mean() + bandwidth * (middle - (mass - mass.detach()) / density)
