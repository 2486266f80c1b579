"""Uniform risk minimisation (Krishnamachari et al., 2024): features should be uniform noise.

f passes a tanh, at inference too, and u is uniform on the tanh's range. Two updates:

1. Backbone and head minimise  CE + λ BCE(D(f), 1).
2. The discriminator minimises  BCE(D(u), 1) + λ BCE(D(f), 0).
"""

from collections.abc import Iterator, Mapping
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.contract import MAIN, Batch, Group, Method, Update
from afield.methods.layers import mlp


class URM(Method):
    class Settings:
        urm_adv_lambda: float = setting(
            0.1, "Adversarial weight, λ", at_least=0, search=lambda r: r.uniform(0, 0.2)
        )
        urm_discriminator_hidden_layers: int = setting(
            1, "D's hidden layers after the first", at_least=0, search=lambda r: r.choice([1, 2, 3])
        )
        urm_discriminator_lr: float = setting(
            5e-5, "D's learning rate", at_least=0, search=lambda r: 10 ** r.uniform(-6, -4.5)
        )
        urm_generator_output: Literal["tanh", "relu"] = setting(
            "tanh",
            "What f passes; with relu, u is uniform on 0 to 1",
            search=lambda r: r.choice(["tanh", "relu"]),
        )

    training_only = ("discriminator",)

    def setup(self) -> None:
        hidden = [100] * (1 + self.settings.urm_discriminator_hidden_layers)
        self.discriminator = mlp(self.feature_width(), *hidden, 1, activation=nn.LeakyReLU)

    def features(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        return features.tanh() if self.settings.urm_generator_output == "tanh" else features.relu()

    def groups(self) -> Mapping[str, Group]:
        return {
            MAIN: Group([self.backbone, self.head]),
            "discriminator": Group([self.discriminator], self.settings.urm_discriminator_lr),
        }

    def updates(self, batch: Batch) -> Iterator[Update]:
        features, weight = self.features(batch.images), self.settings.urm_adv_lambda
        risk = F.cross_entropy(self.head(features), batch.labels)
        loss = risk + weight * F.softplus(-self.discriminator(features)).mean()
        yield Update(loss, {"loss": loss, "risk": risk})

        lowest = -1 if self.settings.urm_generator_output == "tanh" else 0
        noise = torch.empty_like(features).uniform_(lowest, 1)
        loss = F.softplus(-self.discriminator(noise)).mean()
        loss = loss + weight * F.softplus(self.discriminator(features.detach())).mean()
        yield Update(loss, {"disc_loss": loss}, moves="discriminator")
