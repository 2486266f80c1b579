"""Additive disentanglement of domain features with a remix loss (Demirel et al., 2023).

Two backbones give a (label) and s (domain), and u = a − s. For k steps in k + 1, a discriminator
learns the domain from u. In the other, the rest minimises

    CE(h1(a)) + CE(h2(u)) + domain CE(h3(s)) + X + N(a) + N(u) − λ · the discriminator's CE

N is the supervised contrastive loss. X is the mean over all classes of CE(h1(u_p + s_q)), for one
pair p, q of each class that has two images. Inference is h1(a), whose last layer is the head.
"""

import copy
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.contract import MAIN, Batch, Group, Method, Needs, Update
from afield.methods.contrastive import supervised_contrastive
from afield.methods.layers import mlp

_TEMPERATURE, _BETAS = 0.07, (0.5, 0.9)


class ADRMX(Method):
    class Settings:
        lr: float = setting(
            3e-5, "Learning rate", at_least=0, search=lambda r: r.choice([2e-5, 3e-5, 4e-5, 5e-5])
        )
        cnt_lambda: float = setting(1.0, "Weight of N", at_least=0)
        dclf_lambda: float = setting(1.0, "Weight of h3's loss", at_least=0)
        rmxd_lambda: float = setting(1.0, "Weight of X", at_least=0)
        disc_lambda: float = setting(0.75, "Adversarial weight, λ", at_least=0)
        d_steps_per_g_step: int = setting(2, "Discriminator steps, k", at_least=1)
        mlp_width: int = setting(256, "Discriminator's width", at_least=1)
        mlp_depth: int = setting(9, "Its layers", at_least=1, search=lambda r: r.choice([8, 9, 10]))

    needs = Needs(sources=2, batch_size=2)
    training_only = ("domain_backbone", "invariant_head", "domain_head", "discriminator")

    def setup(self) -> None:
        width, domains = self.backbone.num_features, self.task.num_domains
        widths = width, max(width // 2, 1), self.feature_width()
        self.domain_backbone = copy.deepcopy(self.backbone)
        self.hidden = mlp(*widths).append(nn.ReLU())
        self.invariant_head = mlp(*widths, self.task.num_classes)
        self.domain_head = mlp(*widths, domains)
        hidden = [self.settings.mlp_width] * (self.settings.mlp_depth - 1)
        self.discriminator = mlp(width, *hidden, domains)

    def feature_width(self) -> int:
        return max(self.backbone.num_features // 4, 1)

    def features(self, images: Tensor) -> Tensor:
        return self.hidden(self.backbone(images))

    def groups(self) -> Mapping[str, Group]:
        rest = [module for module in self.children() if module is not self.discriminator]
        parts: dict[str, list[nn.Module]] = {MAIN: rest, "discriminator": [self.discriminator]}
        return {name: Group(each, self.settings.lr, 0.0, _BETAS) for name, each in parts.items()}

    def updates(self, batch: Batch) -> Iterator[Update]:
        settings, labels, turns = self.settings, batch.labels, self.settings.d_steps_per_g_step
        discriminating = (batch.step + 1) % (turns + 1) < turns
        with torch.set_grad_enabled(not discriminating):
            label, domain = self.backbone(batch.images), self.domain_backbone(batch.images)
        invariant = label - domain
        adversary = F.cross_entropy(self.discriminator(invariant), batch.domains)
        if discriminating:
            yield Update(adversary, {"disc_loss": adversary}, moves="discriminator")
            return
        risk = F.cross_entropy(self.head(self.hidden(label)), labels)
        contrast = sum(supervised_contrastive(x, labels, _TEMPERATURE) for x in (label, invariant))
        loss = (
            risk
            + F.cross_entropy(self.invariant_head(invariant), labels)
            + settings.dclf_lambda * F.cross_entropy(self.domain_head(domain), batch.domains)
            + settings.rmxd_lambda * self.remix_loss(invariant, domain, labels)
            + settings.cnt_lambda * contrast
            - settings.disc_lambda * adversary
        )
        yield Update(loss, {"gen_loss": loss, "risk": risk})

    def remix_loss(self, invariant: Tensor, domain: Tensor, labels: Tensor) -> Tensor:
        members = F.one_hot(labels, self.task.num_classes)
        scores, (first, second) = (members * (1 + torch.rand_like(domain[:, :1]))).topk(2, dim=0)
        logits = self.head(self.hidden(invariant[first] + domain[second]))
        return (F.cross_entropy(logits, labels[first], reduction="none") * (scores[1] > 0)).mean()
