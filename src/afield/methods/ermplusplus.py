"""ERM++ (Teterwak et al., 2023), as DomainBed's `train.py` runs it.

Only the head trains for T steps, and then everything. The model is the running mean of the weights
from shortly after T. The authors' cuts of the rate and second run on all the data are left out.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch

from afield.config.options import setting
from afield.methods.contract import MAIN, Batch, Group, Method, Update
from afield.methods.milestones import milestone, step_of


class ERMPlusPlus(Method):
    class Settings:
        linear_steps: int | None = milestone(500, "Steps of the head alone, T")
        linear_lr: float = setting(
            5e-5, "Their learning rate", at_least=0, search=lambda r: 10 ** r.uniform(-5, -3.5)
        )

    # The mean starts at DomainBed's step 600, after 100 of the last phase's 4,500.
    prefers = {"average.kind": "uniform", "average.start": 1 / 45}

    def phases(self) -> Sequence[int]:
        return [step_of(self, "linear_steps")]

    def groups(self) -> Mapping[str, Group]:
        return {MAIN: Group([self]), "head": Group([self.head], self.settings.linear_lr)}

    multi_label = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        tuning = batch.step >= step_of(self, "linear_steps")
        with torch.set_grad_enabled(tuning):
            features = self.features(batch.images)
        loss = batch.loss(self.head(features))
        yield Update(loss, moves=MAIN if tuning else "head")
