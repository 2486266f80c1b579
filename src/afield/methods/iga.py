"""Inter-environmental gradient alignment (Koyama and Yamaguchi, 2020).

    loss = mean_i L_i + λ Σ_i |g_i − mean_j g_j|²

g_i is the gradient of L_i in all the weights, and is itself differentiated.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.gradients import gradients_of


class IGA(Method):
    class Settings:
        penalty: float = setting(
            1000.0, "Weight of the penalty, λ", at_least=0, search=lambda r: 10 ** r.uniform(1, 5)
        )

    needs = Needs(sources=2, by_domain=True, second_order=True)

    def updates(self, batch: Batch) -> Iterator[Update]:
        parts = batch.by_domain(batch.images, batch.labels)
        losses = [F.cross_entropy(self(images), labels) for images, labels in parts]
        by_domain = [gradients_of(loss, self, create_graph=True) for loss in losses]
        spreads = []
        for weight in by_domain[0]:
            # The deviations sum to zero, so no gradient would pass through the mean.
            mean = torch.stack([own[weight].detach() for own in by_domain]).mean(dim=0)
            spreads += [F.mse_loss(own[weight], mean, reduction="sum") for own in by_domain]
        risk, penalty = torch.stack(losses).mean(), torch.stack(spreads).sum()
        loss = risk + self.settings.penalty * penalty
        yield Update(loss, {"loss": loss, "risk": risk, "penalty": penalty})
