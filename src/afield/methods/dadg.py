"""Discriminative adversarial domain generalization (Chen et al., 2022), to first order.

For three random domains a, b and c:

1. A discriminator takes a step of plain SGD to tell a from b, and the backbone one against it.
2. T is the loss of a and b together, and θ' is the network after a step of plain SGD on T.
3. The network minimises  T(θ) + L_c(θ').
"""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F

from afield.config.options import setting
from afield.methods.contract import MAIN, Batch, Group, Method, Needs, Update
from afield.methods.gradients import scale_gradient
from afield.methods.layers import mlp
from afield.methods.lookahead import Lookahead


class DADG(Method):
    class Settings:
        adversary_lr: float = setting(1e-5, "Rate of the adversarial step", at_least=0)
        inner_lr: float = setting(5e-4, "Rate of the trial step", at_least=0)
        mlp_width: int = setting(4096, "Discriminator's width", at_least=1)

    needs = Needs(sources=3, by_domain=True)

    def setup(self) -> None:
        width = self.settings.mlp_width
        self.discriminator = mlp(self.feature_width(), width, width, 1)

    def groups(self) -> Mapping[str, Group]:
        both, rate = [self.backbone, self.discriminator], self.settings.adversary_lr
        return {
            MAIN: Group([self.backbone, self.head]),
            "adversarial": Group(both, rate, weight_decay=0.0, plain_sgd=True),
        }

    def updates(self, batch: Batch) -> Iterator[Update]:
        parts = batch.by_domain(batch.images, batch.labels)
        a, b, (test_images, test_labels) = (parts[i] for i in batch.rng.permutation(len(parts))[:3])
        images, labels = map(torch.cat, zip(a, b, strict=True))
        of_a, of_b = self.discriminator(scale_gradient(self.features(images), -1)).chunk(2)
        loss = (F.softplus(-of_a) + F.softplus(of_b)).mean() / 2
        yield Update(loss, {"disc_loss": loss}, moves="adversarial")

        risk, rate = F.cross_entropy(self(images), labels), self.settings.inner_lr
        ahead = Lookahead([self.backbone, self.head], risk, lambda _, slope: rate * slope)
        loss = ahead.stand_in + F.cross_entropy(ahead(self, test_images), test_labels)
        yield Update(loss, {"loss": loss, "risk": risk})
