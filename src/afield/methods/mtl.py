"""Marginal transfer learning (Blanchard et al., 2011 and 2021).

    e_i = ρ · mean f + (1 − ρ) · (the previous e_i);    loss = Σ_i CE(head([f, e_i]))

At inference e is the mean feature of the batch. DomainBed overwrites e with noise; this does not.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update


class MTL(Method):
    class Settings:
        mtl_ema: float = setting(
            0.99,
            "Weight of the current batch in a domain's embedding, ρ",
            at_least=0,
            at_most=1,
            search=lambda r: r.choice([0.5, 0.9, 0.99, 1.0]),
        )

    needs = Needs(by_domain=True)
    training_only = ("embeddings",)
    depends_on_batch = True
    embeddings: Tensor

    def setup(self) -> None:
        shape = self.task.num_domains, self.backbone.num_features
        self.register_buffer("embeddings", torch.zeros(shape))

    def feature_width(self) -> int:
        return 2 * self.backbone.num_features

    def features(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        return torch.cat([features, features.mean(dim=0).expand_as(features)], dim=1)

    def updates(self, batch: Batch) -> Iterator[Update]:
        features, present = self.backbone(batch.images), batch.present_domains()
        means = features.unflatten(0, (len(present), -1)).mean(dim=1)
        embeddings = torch.lerp(self.embeddings[present], means, self.settings.mtl_ema)
        self.embeddings[present] = embeddings.detach()
        joined = torch.cat([features, embeddings.repeat_interleave(batch.sizes[0], dim=0)], dim=1)
        yield Update(batch.losses_by_domain(self.head(joined)).sum())
