"""Domain-adversarial training (Ganin et al., 2016), by alternation as in DomainBed.

    A = CE(discriminator(u), domain) + ρ · mean |∇_u Σ CE|²,    u = f

For k steps in k + 1 the discriminator minimises A. In the other, backbone and head minimise
CE − λ A. Each side has its own optimizer.
"""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Group, Method, Needs, Update
from afield.methods.layers import mlp


class DANN(Method):
    class Settings:
        adversary_weight: float = setting(
            1.0, "λ", at_least=0, search=lambda r: 10 ** r.uniform(-2, 2), search_name="lambda"
        )
        d_steps_per_g_step: int = setting(
            1, "Discriminator steps, k", at_least=1, search=lambda r: int(2 ** r.uniform(0, 3))
        )
        grad_penalty: float = setting(
            0.0, "Gradient penalty, ρ", at_least=0, search=lambda r: 10 ** r.uniform(-2, 1)
        )
        beta1: float = setting(
            0.5, "Adam's first beta", at_least=0, below=1, search=lambda r: r.choice([0.0, 0.5])
        )
        mlp_width: int = setting(
            256, "Discriminator's width", at_least=1, search=lambda r: int(2 ** r.uniform(6, 10))
        )
        mlp_depth: int = setting(3, "Its layers", at_least=1, search=lambda r: r.choice([3, 4, 5]))
        mlp_dropout: float = setting(
            0.0, "Its dropout", at_least=0, below=1, search=lambda r: r.choice([0.0, 0.1, 0.5])
        )
        lr_g: float | None = setting(
            None,
            "Backbone learning rate; default optim.lr",
            at_least=0,
            search=lambda r: 10 ** r.uniform(-5, -3.5),
        )
        lr_d: float | None = setting(
            None, "Discriminator's rate", at_least=0, search=lambda r: 10 ** r.uniform(-5, -3.5)
        )
        weight_decay_g: float = setting(
            0.0, "Backbone's decay", at_least=0, search=lambda r: 10 ** r.uniform(-6, -2)
        )
        weight_decay_d: float = setting(
            0.0, "Discriminator's decay", at_least=0, search=lambda r: 10 ** r.uniform(-6, -2)
        )

    needs = Needs(sources=2)

    def setup(self) -> None:
        settings = self.settings
        widths = [self.backbone.num_features] + [settings.mlp_width] * (settings.mlp_depth - 1)
        self.discriminator = mlp(*widths, self.task.num_domains, dropout=settings.mlp_dropout)

    def groups(self) -> Mapping[str, Group]:
        settings, own = self.settings, [self.backbone, self.head]
        adversary = [module for module in self.children() if module not in own]
        betas = (settings.beta1, 0.9)
        return {
            "generator": Group(own, settings.lr_g, settings.weight_decay_g, betas),
            "discriminator": Group(adversary, settings.lr_d, settings.weight_decay_d, betas),
        }

    def updates(self, batch: Batch) -> Iterator[Update]:
        turns = self.settings.d_steps_per_g_step
        if (batch.step + 1) % (turns + 1) < turns:
            with torch.no_grad():
                features = self.features(batch.images)
            loss = self.adversary_loss(features, batch)
            yield Update(loss, {"disc_loss": loss}, moves="discriminator")
        else:
            features = self.features(batch.images)
            loss = F.cross_entropy(self.head(features), batch.labels)
            loss = loss - self.settings.adversary_weight * self.adversary_loss(features, batch)
            yield Update(loss, {"gen_loss": loss}, moves="generator")

    def adversary_loss(self, features: Tensor, batch: Batch) -> Tensor:
        evidence = self.evidence(features, batch.labels).requires_grad_()
        losses = F.cross_entropy(self.discriminator(evidence), batch.domains, reduction="none")
        loss = self.reduce(losses, batch.labels)
        if self.settings.grad_penalty:
            (slope,) = torch.autograd.grad(losses.sum(), evidence, create_graph=True)
            loss = loss + self.settings.grad_penalty * slope.square().sum(dim=1).mean()
        return loss

    def evidence(self, features: Tensor, labels: Tensor) -> Tensor:
        """The discriminator's input."""
        return features

    def reduce(self, losses: Tensor, labels: Tensor) -> Tensor:
        """One loss from the discriminator's loss on each image."""
        return losses.mean()
