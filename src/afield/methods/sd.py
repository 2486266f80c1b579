"""Spectral decoupling (Pezeshki et al., 2021):  loss = CE + λ · mean(logits²)."""

from collections.abc import Iterator

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Update


class SD(Method):
    class Settings:
        sd_reg: float = setting(
            0.1, "Weight of the penalty, λ", at_least=0, search=lambda r: 10 ** r.uniform(-5, -1)
        )

    multi_label = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        logits = self(batch.images)
        risk, penalty = batch.loss(logits), logits.square().mean()
        loss = risk + self.settings.sd_reg * penalty
        yield Update(loss, {"loss": loss, "risk": risk, "penalty": penalty})
