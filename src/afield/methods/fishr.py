"""Fishr (Ramé et al., 2022): the variance of the images' gradients must match across domains.

v_i is the population variance, entry by entry, of domain i's gradients in the head.

    E_i ← ρ E_i + (1 − ρ) v_i,    u_i = E_i / (1 − ρ)
    loss = CE + λ_t · mean over domains and entries of (u_i − mean_j u_j)²

λ_t is 0 until step T and then λ, and at T the optimizer starts afresh.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.layers import as_matrix, with_ones
from afield.methods.milestones import milestone, step_of


class Fishr(Method):
    class Settings:
        fishr_lambda: float = setting(
            1000.0,
            "Weight of the penalty, λ",
            at_least=0,
            search=lambda r: 10 ** r.uniform(1, 4),
            search_name="lambda",
        )
        penalty_anneal_iters: int | None = milestone(
            1500, "Steps before the penalty, T", search=lambda r: int(r.uniform(0, 5000))
        )
        ema: float = setting(
            0.95, "Decay of E, ρ", at_least=0, below=1, search=lambda r: r.uniform(0.9, 0.99)
        )

    needs = Needs(sources=2, batch_size=2, by_domain=True)
    variances: Tensor

    def setup(self) -> None:
        shape = self.task.num_domains, *as_matrix(self.head).shape
        self.register_buffer("variances", torch.zeros(shape))

    def updates(self, batch: Batch) -> Iterator[Update]:
        features, present = self.features(batch.images), batch.present_domains()
        logits, decay = self.head(features), self.settings.ema
        parts = batch.by_domain(features, logits, batch.labels)
        newest = torch.stack([gradient_variance(*part) for part in parts])
        averaged = torch.lerp(newest, self.variances[present], decay)
        self.variances[present] = averaged.detach()
        penalty = (averaged / (1 - decay)).var(dim=0, correction=0).mean()
        risk, start = F.cross_entropy(logits, batch.labels), step_of(self, "penalty_anneal_iters")
        loss = risk + (self.settings.fishr_lambda if batch.step >= start else 0.0) * penalty
        metrics = {"loss": loss, "risk": risk, "penalty": penalty}
        yield Update(loss, metrics, reset_optimizer=batch.step == start)


def gradient_variance(features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """An image's gradient in the head is its residual ⊗ [f, 1], so two products give v."""
    residuals = logits.softmax(dim=1) - F.one_hot(labels, logits.shape[1])
    inputs, count = with_ones(features), len(labels)
    return residuals.square().T @ inputs.square() / count - (residuals.T @ inputs / count).square()
