"""Fish (Shi et al., 2022): a first-order way to align the domains' gradients.

From θ, one step of the optimizer on each domain in turn leads to θ'. Then θ ← θ + ε (θ' − θ).
The optimizer's state carries over.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update


class Fish(Method):
    class Settings:
        meta_lr: float = setting(
            0.5,
            "Fraction of the inner steps that is kept, ε",
            at_least=0,
            search=lambda r: r.choice([0.05, 0.1, 0.5]),
        )

    needs = Needs(sources=2, by_domain=True)

    def updates(self, batch: Batch) -> Iterator[Update]:
        weights = [each.detach() for each in self.parameters() if each.requires_grad]
        before = [each.clone() for each in weights]
        for images, labels in batch.by_domain(batch.images, batch.labels):
            yield Update(F.cross_entropy(self(images), labels))
        torch._foreach_lerp_(weights, before, 1 - self.settings.meta_lr)
