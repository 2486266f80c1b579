"""Transfer (Zhang et al., 2021): no head near the real one may tell the domains' losses apart.

Δ is the highest domain loss less the lowest, under an adversary's head h'. A step has three parts:

1. Backbone and head minimise CE.
2. The backbone minimises λ Δ.
3. h' starts again from the head and takes k steps of SGD up λ Δ, staying within δ of the head.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.layers import as_matrix, with_ones


class Transfer(Method):
    class Settings:
        t_lambda: float = setting(
            1.0, "Weight of the gap, λ", at_least=0, search=lambda r: 10 ** r.uniform(-2, 1)
        )
        delta: float = setting(
            2.0, "The adversary's reach, δ", above=0, search=lambda r: r.uniform(0.1, 3)
        )
        d_steps_per_g: int = setting(
            10, "Its steps, k", at_least=0, search=lambda r: r.choice([1, 2, 5])
        )
        lr_d: float = setting(
            1e-3, "Its learning rate", at_least=0, search=lambda r: 10 ** r.uniform(-4.5, -2.5)
        )

    needs = Needs(sources=2, by_domain=True)
    adversary: Tensor

    def setup(self) -> None:
        self.register_buffer("adversary", as_matrix(self.head))

    def updates(self, batch: Batch) -> Iterator[Update]:
        if batch.step == 0:  # The head may have been fitted since `setup`.
            self.adversary.copy_(as_matrix(self.head))
        yield Update(F.cross_entropy(self(batch.images), batch.labels))

        gap = self.gap(self.features(batch.images), self.adversary, batch)
        if gap.requires_grad:  # Not with a frozen backbone.
            yield Update(gap, {"gap": gap})

        with torch.no_grad():
            features = self.features(batch.images)
        head = as_matrix(self.head)
        offset = torch.zeros_like(head)
        for _ in range(self.settings.d_steps_per_g):
            gap = self.gap(features, head + offset.requires_grad_(), batch)
            offset = offset.detach() + self.settings.lr_d * torch.autograd.grad(gap, offset)[0]
            offset = offset * (self.settings.delta / offset.norm()).clamp(max=1)
        self.adversary = head + offset

    def gap(self, features: Tensor, head: Tensor, batch: Batch) -> Tensor:
        losses = batch.losses_by_domain(with_ones(features) @ head.T)
        return self.settings.t_lambda * (losses.amax() - losses.amin())
