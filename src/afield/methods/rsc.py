"""Representation self-challenging (Huang et al., 2020), on pooled features as in DomainBed.

An image's mask mutes the fraction p_f of its features with the largest gradient of the true class's
logit. The fraction p_b of the images whose true-class probability falls most under their masks use
them:  loss = CE(head(f · mask)).
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Update


class RSC(Method):
    class Settings:
        rsc_f_drop_factor: float = setting(
            1 / 3,
            "Fraction of features, p_f",
            at_least=0,
            at_most=1,
            search=lambda r: r.uniform(0, 0.5),
        )
        rsc_b_drop_factor: float = setting(
            1 / 3,
            "Fraction of images, p_b",
            at_least=0,
            at_most=1,
            search=lambda r: r.uniform(0, 0.5),
        )

    def updates(self, batch: Batch) -> Iterator[Update]:
        features = self.features(batch.images)
        logits = self.head(features * self.masks(features, batch.labels))
        yield Update(F.cross_entropy(logits, batch.labels))

    @torch.no_grad()
    def masks(self, features: Tensor, labels: Tensor) -> Tensor:
        """True for the entries that are kept."""
        slopes = self.head.weight[labels]  # A linear head's gradient is its row.
        kept = slopes < slopes.quantile(1 - self.settings.rsc_f_drop_factor, dim=1, keepdim=True)
        change = self.head(features).softmax(dim=1) - self.head(features * kept).softmax(dim=1)
        fall = change.gather(1, labels.unsqueeze(1))
        return kept | (fall < fall.quantile(1 - self.settings.rsc_b_drop_factor))
