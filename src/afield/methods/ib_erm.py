"""ERM with an information bottleneck (Ahuja et al., 2021).

    loss = mean_i L_i + λ_t · mean over domains and entries of the unbiased variance of f

λ_t is 0 until step T and then λ, and at T the optimizer starts afresh.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.milestones import milestone, step_of


class IBERM(Method):
    class Settings:
        ib_lambda: float = setting(
            100.0, "Weight of the variance, λ", at_least=0, search=lambda r: 10 ** r.uniform(-1, 5)
        )
        ib_penalty_anneal_iters: int | None = milestone(
            500, "Steps before the bottleneck, T", search=lambda r: int(10 ** r.uniform(0, 4))
        )

    needs = Needs(batch_size=2, by_domain=True)

    multi_label = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        features = self.features(batch.images)
        risk = batch.losses_by_domain(self.head(features)).mean()
        yield with_bottleneck(self, Update(risk, {"risk": risk}), features, batch)


def with_bottleneck(method: Method, update: Update, features: Tensor, batch: Batch) -> Update:
    variance = torch.stack([own.var(dim=0).mean() for own in features.split(batch.sizes)]).mean()
    start = step_of(method, "ib_penalty_anneal_iters")
    loss = update.loss + (method.settings.ib_lambda if batch.step >= start else 0.0) * variance
    metrics = {**(update.metrics or {}), "loss": loss, "variance": variance}
    return Update(loss, metrics, reset_optimizer=update.reset_optimizer or batch.step == start)
