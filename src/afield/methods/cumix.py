"""Curriculum mixing (Mancini et al., 2020): gently within a domain at first, then across domains.

    loss = w CE + w_f CE(head(mixed features)) + w_x CE(mixed images)

Mixing gives each image a partner and a weight λ ~ Beta(β, β), and blends values and labels alike.
With r the steps so far over the warm-up's, β = β_max r, kept from 0.1 to β_max. The partner is of
the same domain with probability 2 − r, and otherwise of the next in a random ring.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.pairs import ring_pairs
from afield.runtime.tensors import to_device

_LEAST_BETA = 0.1


class CuMix(Method):
    class Settings:
        plain_weight: float = setting(3.0, "Weight of the plain loss, w", at_least=0)
        feature_weight: float = setting(3.0, "Weight of the mixed features', w_f", at_least=0)
        image_weight: float = setting(0.1, "Weight of the mixed images', w_x", at_least=0)
        max_beta: float = setting(0.6, "The strongest mixing, β_max", above=0)
        warmup: float = setting(
            1 / 3, "Fraction of the run that mixes only within domains", above=0
        )

    needs = Needs(by_domain=True)

    def updates(self, batch: Batch) -> Iterator[Update]:
        settings, features = self.settings, self.features(batch.images)
        risk = F.cross_entropy(self.head(features), batch.labels)
        mixed, targets = self.mix(features, batch)
        loss = settings.plain_weight * risk
        loss = loss + settings.feature_weight * F.cross_entropy(self.head(mixed), targets)
        yield Update(loss, {"loss": loss, "risk": risk}, accumulate=True)
        mixed, targets = self.mix(batch.images, batch)
        loss = settings.image_weight * F.cross_entropy(self(mixed), targets)
        yield Update(loss, {"image_loss": loss})

    def mix(self, values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The blended values, and their soft labels."""
        largest, rng, count = self.settings.max_beta, batch.rng, len(values)
        ramp = batch.step / (self.settings.warmup * self.task.steps)
        beta = min(largest, max(_LEAST_BETA, largest * ramp))
        partners = np.empty(count, np.int64)
        for own, other in ring_pairs(np.split(np.arange(count), len(batch.sizes)), rng):
            stays = rng.random(len(own)) < 2 - ramp
            partners[own] = np.where(stays, rng.permutation(own), rng.permutation(other))
        rows = to_device(partners, values.device)
        weights = to_device(rng.beta(beta, beta, count).astype(np.float32), values.device)

        def blend(tensor: Tensor) -> Tensor:
            return torch.lerp(tensor[rows], tensor, weights.view(-1, *[1] * (tensor.ndim - 1)))

        return blend(values), blend(F.one_hot(batch.labels, self.task.num_classes).float())
