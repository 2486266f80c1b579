"""Episodic training (Li et al., 2019): backbone and head each learn to work with a new partner.

Each source has a specialist backbone F_i and head H_i, and R is a random head that never trains.

1. The specialists minimise  Σ_i CE(H_i(F_i(x_i))).
2. For two random domains a ≠ b, backbone F and head H minimise

    Σ_i L_i + λ_f CE(H_a(F(x_b))) + λ_c CE(H(F_a(x_b))) + λ_r Σ_i CE(R(F(x_i)))

During the warm-up, only the first term.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from afield.config.options import setting
from afield.methods.contract import MAIN, Batch, Group, Method, Needs, Update
from afield.methods.layers import Frozen


class EpiFCR(Method):
    class Settings:
        feature_weight: float = setting(2.0, "Weight of a specialist head's loss, λ_f", at_least=0)
        head_weight: float = setting(0.05, "Weight of a specialist backbone's, λ_c", at_least=0)
        random_weight: float = setting(0.1, "Weight of the random head's, λ_r", at_least=0)
        warmup: float = setting(1 / 6, "Fraction of the run without them", at_least=0, at_most=1)

    needs = Needs(sources=2, by_domain=True, max_sources=8)

    def setup(self) -> None:
        network = nn.Sequential(self.backbone, self.head)
        self.specialists: Any = nn.ModuleList(
            copy.deepcopy(network) for _ in range(self.task.num_domains)
        )
        self.random_head = Frozen(nn.Linear(self.feature_width(), self.task.num_classes))

    def groups(self) -> Mapping[str, Group]:
        return {MAIN: Group([self.backbone, self.head]), "specialists": Group([self.specialists])}

    def updates(self, batch: Batch) -> Iterator[Update]:
        for _, head in self.specialists if batch.step == 0 else ():  # It may have been fitted.
            head.load_state_dict(self.head.state_dict())
        settings, parts = self.settings, batch.by_domain(batch.images, batch.labels)
        specialists = [self.specialists[source] for source in batch.sources]
        # One by one, so that only one backbone's activations are held at a time.
        for specialist, (images, labels) in zip(specialists, parts, strict=True):
            loss = F.cross_entropy(specialist(images), labels)
            more = specialist is not specialists[-1]
            yield Update(loss, {"specialist_loss": loss}, moves="specialists", accumulate=more)

        features = self.features(batch.images)
        losses = batch.losses_by_domain(self.head(features))
        loss = losses.sum()
        if batch.step >= settings.warmup * self.task.steps:
            a, b = batch.rng.permutation(len(parts))[:2]
            (backbone, head), (images, labels) = specialists[a], parts[b]
            with torch.no_grad():
                foreign = backbone(images)
            own, random = features.split(batch.sizes)[b], self.random_head(features)
            loss = loss + settings.feature_weight * F.cross_entropy(head(own), labels)
            loss = loss + settings.head_weight * F.cross_entropy(self.head(foreign), labels)
            loss = loss + settings.random_weight * batch.losses_by_domain(random).sum()
        yield Update(loss, {"loss": loss, "risk": losses.mean()})
