"""Invariant risk minimisation (Arjovsky et al., 2019).

    loss = mean_i L_i + λ_t · mean_i g(even rows of i) · g(odd rows of i)

g is the derivative of CE(w · logits) in the scalar w, at w = 1. λ_t is 1 until step T and then λ,
and at T the optimizer starts afresh, since the gradient's scale jumps.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.milestones import milestone, step_of


class IRM(Method):
    class Settings:
        irm_lambda: float = setting(
            100.0, "Weight of the penalty, λ", at_least=0, search=lambda r: 10 ** r.uniform(-1, 5)
        )
        irm_penalty_anneal_iters: int | None = milestone(
            500, "Warm-up steps, T", search=lambda r: int(10 ** r.uniform(0, 4))
        )

    needs = Needs(batch_size=2, by_domain=True)

    def updates(self, batch: Batch) -> Iterator[Update]:
        yield self.irm_update(self(batch.images), batch)

    def irm_update(self, logits: Tensor, batch: Batch) -> Update:
        risk = batch.losses_by_domain(logits).mean()
        penalties = [irm_penalty(*part) for part in batch.by_domain(logits, batch.labels)]
        penalty = torch.stack(penalties).mean()
        switch = step_of(self, "irm_penalty_anneal_iters")
        loss = risk + (self.settings.irm_lambda if batch.step >= switch else 1.0) * penalty
        metrics = {"loss": loss, "risk": risk, "penalty": penalty}
        return Update(loss, metrics, reset_optimizer=batch.step == switch)


def irm_penalty(logits: Tensor, labels: Tensor) -> Tensor:
    """In closed form, g is the expected logit less the true class's: no double backward pass."""
    slopes = (logits.softmax(dim=1) * logits).sum(dim=1) - logits.gather(1, labels[:, None])[:, 0]
    return slopes[0::2].mean() * slopes[1::2].mean()
