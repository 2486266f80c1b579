"""A method of your own: spectral decoupling (Pezeshki et al., 2021).

loss = CE + λ · mean(logits²)

afield train DATA --holdout sketch --method examples/spectral_decoupling.py:SpectralDecoupling
"""

from dataclasses import dataclass

import torch.nn.functional as F

import afield


class SpectralDecoupling(afield.Method):
    @dataclass(frozen=True)
    class Settings:
        weight: float = afield.setting(
            0.1,
            "Weight of the penalty on the logits, λ",
            at_least=0,
            search=lambda rng: 10 ** rng.uniform(-5, -1),
        )

    def updates(self, batch: afield.Batch):
        logits = self(batch.images)
        penalty = logits.square().mean()
        loss = F.cross_entropy(logits, batch.labels) + self.settings.weight * penalty
        yield afield.Update(loss, {"loss": loss, "penalty": penalty})
