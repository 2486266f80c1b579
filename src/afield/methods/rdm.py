"""Risk distribution matching (Nguyen et al., 2024).

A holds every image's loss, and W those of the domain whose L_i is the highest. ERM until step T,
and then a new optimizer with a rate of its own minimises

    mean_i L_i + λ MMD(W, A) + ω (variance A + variance W)
"""

from collections.abc import Iterator, Mapping

import torch.nn.functional as F

from afield.config.options import setting
from afield.methods.contract import MAIN, Batch, Group, Method, Needs, Update
from afield.methods.milestones import milestone, step_of
from afield.methods.mmd import BANDWIDTHS, gaussian_mmd


class RDM(Method):
    class Settings:
        rdm_lambda: float = setting(
            5.0, "Weight of the distance, λ", at_least=0, search=lambda r: r.uniform(0.1, 10)
        )
        rdm_penalty_anneal_iters: int | None = milestone(
            1500, "Steps of ERM, T", search=lambda r: int(r.uniform(800, 2700))
        )
        variance_weight: float = setting(
            0.004, "Weight of the variances, ω", at_least=0, search=lambda r: r.uniform(1e-3, 7e-3)
        )
        rdm_lr: float = setting(
            1.5e-5, "Learning rate from T on", at_least=0, search=lambda r: r.uniform(8e-6, 2e-5)
        )

    needs = Needs(sources=2, batch_size=2, by_domain=True)
    prefers_in_domainbed = {"train.batch_size": 88}

    def groups(self) -> Mapping[str, Group]:
        return {MAIN: Group([self]), "matching": Group([self], self.settings.rdm_lr)}

    def updates(self, batch: Batch) -> Iterator[Update]:
        losses = F.cross_entropy(self(batch.images), batch.labels, reduction="none")
        risk = losses.mean()
        if batch.step < step_of(self, "rdm_penalty_anneal_iters"):
            yield Update(risk, {"loss": risk, "risk": risk})
            return
        by_domain = losses.view(len(batch.sizes), -1)
        worst = by_domain.index_select(0, by_domain.mean(dim=1).argmax(dim=0, keepdim=True))
        penalty = gaussian_mmd(worst.T, losses[:, None], (1e-4, *BANDWIDTHS))
        spread = self.settings.variance_weight * (losses.var() + worst.var())
        loss = risk + self.settings.rdm_lambda * penalty + spread
        yield Update(loss, {"loss": loss, "risk": risk, "penalty": penalty}, moves="matching")
