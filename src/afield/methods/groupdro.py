"""Group distributionally robust optimisation (Sagawa et al., 2020), with domains as the groups.

    q_i ← q_i · exp(η L_i), renormalised;    loss = Σ_i q_i L_i

When a step has only some of the sources, q is renormalised over those.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update


class GroupDRO(Method):
    class Settings:
        groupdro_eta: float = setting(
            0.01,
            "Step size of the weights, η",
            at_least=0,
            search=lambda r: 10 ** r.uniform(-3, -1),
        )

    needs = Needs(by_domain=True)
    log_weights: Tensor  # Logarithms, so that no weight underflows for good.

    def setup(self) -> None:
        self.register_buffer("log_weights", torch.zeros(self.task.num_domains))

    multi_label = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        losses, present = batch.losses_by_domain(self(batch.images)), batch.present_domains()
        self.log_weights[present] += self.settings.groupdro_eta * losses.detach()
        self.log_weights -= self.log_weights.max()
        yield Update(self.log_weights[present].softmax(dim=0) @ losses)
