"""An adversarial autoencoder with MMD (Li et al., 2018).

z = E(f) is a linear code. A linear decoder G and the classifier, whose last layer is the head,
take it after dropout. n is Laplace noise.

1. All but the discriminator D minimises

    CE + λ_r mean (G(z) − f)² + λ_m mean_{i<j} MMD(z_i, z_j) + λ_a mean (D(z) − 1)²

2. D minimises  mean (D(n) − 1)² + mean D(z)².

As a target, f is a constant: otherwise the backbone could lower that term by shrinking it.
"""

from collections.abc import Iterator, Mapping
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.contract import MAIN, Batch, Group, Method, Needs, Update
from afield.methods.layers import mlp
from afield.methods.mmd import gaussian_mmd

_BANDWIDTHS = (1 / 2, 1 / 10, 1 / 20)


class MMDAAE(Method):
    class Settings:
        reconstruction_weight: float = setting(0.1, "Weight of the decoder's, λ_r", at_least=0)
        mmd_weight: float = setting(2.0, "Weight of the distance, λ_m", at_least=0)
        adversary_weight: float = setting(0.1, "Weight of the prior, λ_a", at_least=0)
        mlp_width: int = setting(2000, "Width of the code and the hidden layers", at_least=1)
        dropout: float = setting(0.25, "Dropout on the code", at_least=0, below=1)

    needs = Needs(sources=2, by_domain=True)
    training_only = ("decoder", "discriminator")

    def setup(self) -> None:
        features, width = self.backbone.num_features, self.settings.mlp_width
        self.encoder = nn.Linear(features, width)
        self.dropout = nn.Dropout(self.settings.dropout)
        self.hidden = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.decoder = nn.Linear(width, features)
        self.discriminator = mlp(width, width, 1)

    def feature_width(self) -> int:
        return self.settings.mlp_width

    def features(self, images: Tensor) -> Tensor:
        return self.hidden(self.encoder(self.backbone(images)))

    def groups(self) -> Mapping[str, Group]:
        rest = [module for module in self.children() if module is not self.discriminator]
        return {MAIN: Group(rest), "discriminator": Group([self.discriminator])}

    def updates(self, batch: Batch) -> Iterator[Update]:
        settings, features = self.settings, self.backbone(batch.images)
        dropped = self.dropout(codes := self.encoder(features))
        risk = F.cross_entropy(self.head(self.hidden(dropped)), batch.labels)
        distances = [distance(*pair) for pair in combinations(codes.split(batch.sizes), 2)]
        penalty = torch.stack(distances).mean()
        loss = (
            risk
            + settings.reconstruction_weight * F.mse_loss(self.decoder(dropped), features.detach())
            + settings.mmd_weight * penalty
            + settings.adversary_weight * (self.discriminator(codes) - 1).square().mean()
        )
        yield Update(loss, {"loss": loss, "risk": risk, "penalty": penalty})

        noise = torch.empty_like(codes).exponential_() - torch.empty_like(codes).exponential_()
        loss = (self.discriminator(noise) - 1).square().mean()
        loss = loss + self.discriminator(codes.detach()).square().mean()
        yield Update(loss, {"disc_loss": loss}, moves="discriminator")


def distance(first: Tensor, second: Tensor) -> Tensor:
    """MMD under the mean of three Gaussian kernels, of variances 1, 5 and 10."""
    return gaussian_mmd(first, second, _BANDWIDTHS) / len(_BANDWIDTHS)
