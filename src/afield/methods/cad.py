"""The contrastive adversarial domain bottleneck (Ruan et al., 2022).

P_ab is the softmax of f_a · f_b / τ over the images b ≠ a.

    loss = CE + λ · mean_a −(τ / 0.07) log Σ_{b of another domain} P_ab

An image with no such b is left out. DomainBed also leaves out those with no class mate.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.contrastive import masked_logsumexp, masked_mean

_BASE_TEMPERATURE = 0.07


class CAD(Method):
    class Settings:
        lmbda: float = setting(
            0.1,
            "Weight of the bottleneck, λ",
            at_least=0,
            search=lambda r: r.choice([1e-4, 1e-3, 1e-2, 1e-1, 1, 1e1, 1e2]),
        )
        temperature: float = setting(
            0.1, "Temperature, τ", above=0, search=lambda r: r.choice([0.05, 0.1])
        )

    needs = Needs(sources=2)

    def updates(self, batch: Batch) -> Iterator[Update]:
        features, temperature = self.features(batch.images), self.settings.temperature
        similarity, compared = features @ features.T / temperature, self.compared(batch.labels)
        foreign = compared & (batch.domains[:, None] != batch.domains)
        surprise = masked_logsumexp(similarity, compared) - masked_logsumexp(similarity, foreign)
        penalty = temperature / _BASE_TEMPERATURE * masked_mean(surprise, foreign.any(dim=1))
        risk = F.cross_entropy(self.head(features), batch.labels)
        loss = risk + self.settings.lmbda * penalty
        yield Update(loss, {"loss": loss, "risk": risk, "penalty": penalty})

    def compared(self, labels: Tensor) -> Tensor:
        """For each image, those that its softmax runs over."""
        return ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
