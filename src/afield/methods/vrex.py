"""Variance risk extrapolation (Krueger et al., 2021).

    loss = mean_i L_i + λ_t · variance_i L_i

The variance is the population's. λ_t is 1 until step T and then λ, and at T the optimizer starts
afresh.
"""

from collections.abc import Iterator

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.milestones import milestone, step_of


class VREx(Method):
    class Settings:
        vrex_lambda: float = setting(
            10.0, "Weight of the variance, λ", at_least=0, search=lambda r: 10 ** r.uniform(-1, 5)
        )
        vrex_penalty_anneal_iters: int | None = milestone(
            500, "Warm-up steps, T", search=lambda r: int(10 ** r.uniform(0, 4))
        )

    needs = Needs(by_domain=True)

    multi_label = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        losses = batch.losses_by_domain(self(batch.images))
        risk, penalty = losses.mean(), losses.var(correction=0)
        switch = step_of(self, "vrex_penalty_anneal_iters")
        loss = risk + (self.settings.vrex_lambda if batch.step >= switch else 1.0) * penalty
        metrics = {"loss": loss, "risk": risk, "penalty": penalty}
        yield Update(loss, metrics, reset_optimizer=batch.step == switch)
