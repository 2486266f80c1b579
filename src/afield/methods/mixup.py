"""Mixup across domains (Yan et al., 2020).

For each ring pair of domains (i, j), with one λ ~ Beta(α, α):

    loss = λ CE(f(λ x_i + (1 − λ) x_j), y_i) + (1 − λ) CE(the same logits, y_j)

averaged over the pairs.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.pairs import ring_pairs


class Mixup(Method):
    class Settings:
        mixup_alpha: float = setting(
            0.2, "Mixing weight ~ Beta(α, α)", above=0, search=lambda r: 10 ** r.uniform(-1, 1)
        )

    needs = Needs(sources=2, by_domain=True)

    def updates(self, batch: Batch) -> Iterator[Update]:
        alpha = self.settings.mixup_alpha
        blends, targets = [], []
        one_hot = F.one_hot(batch.labels, self.task.num_classes).to(batch.images.dtype)
        for first, second in ring_pairs(batch.by_domain(batch.images, one_hot), batch.rng):
            weight = float(batch.rng.beta(alpha, alpha))
            blends.append(torch.lerp(second[0], first[0], weight))
            targets.append(torch.lerp(second[1], first[1], weight))
        yield Update(F.cross_entropy(self(torch.cat(blends)), torch.cat(targets)))
