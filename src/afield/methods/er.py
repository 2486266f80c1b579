"""Entropy regularisation (Zhao et al., 2020): removing what tells the class in one domain only.

Beside a domain discriminator D, each source has two classifiers T_i and U_i. CE* is the mean over
the classes present of each class's mean CE.

1. The T_i minimise  mean_i CE*(T_i(f_i)).
2. All else minimises

    CE + CE(D(f), domain) + mean_i CE*(U_i(f_i)) + mean_i CE*(T_i(f of the other domains))

The last three terms' gradients into f are multiplied by −λ_d, −λ_u and λ_t.
"""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.contract import MAIN, Batch, Group, Method, Needs, Update
from afield.methods.gradients import scale_gradient
from afield.methods.layers import mlp


class ER(Method):
    class Settings:
        domain_weight: float = setting(0.1, "Weight of the discriminator, λ_d", at_least=0)
        transfer_weight: float = setting(0.05, "Weight of the T_i, λ_t", at_least=0)
        entropy_weight: float = setting(0.001, "Weight of the U_i, λ_u", at_least=0)
        classifier_lr: float = setting(0.1, "Rate of T_i and U_i, over optim.lr", at_least=0)
        mlp_width: int = setting(1024, "Width of their and D's first layer", at_least=4)

    needs = Needs(sources=2, by_domain=True)

    def setup(self) -> None:
        def classifier(outputs: int) -> nn.Module:
            width = self.settings.mlp_width
            return mlp(self.feature_width(), width, width // 4, outputs).insert(-1, nn.Dropout(0.5))

        classes, sources = self.task.num_classes, range(self.task.num_domains)
        self.discriminator = classifier(len(sources))
        self.teachers = nn.ModuleList(classifier(classes) for _ in sources)
        self.adversaries = nn.ModuleList(classifier(classes) for _ in sources)

    def groups(self) -> Mapping[str, Group]:
        rate = self.settings.classifier_lr * self.task.lr
        return {
            MAIN: Group([self.backbone, self.head, self.discriminator]),
            "teachers": Group([self.teachers], rate),
            "adversaries": Group([self.adversaries], rate),
        }

    def updates(self, batch: Batch) -> Iterator[Update]:
        settings, features = self.settings, self.features(batch.images)
        loss = _mean_loss(self.teachers, batch, batch.by_domain(features.detach(), batch.labels))
        yield Update(loss, {"teacher_loss": loss}, moves="teachers")

        risk = F.cross_entropy(self.head(features), batch.labels)
        guesses = self.discriminator(scale_gradient(features, -settings.domain_weight))
        adversary = F.cross_entropy(guesses, batch.domains)
        own = batch.by_domain(scale_gradient(features, -settings.entropy_weight), batch.labels)
        parts = batch.by_domain(scale_gradient(features, settings.transfer_weight), batch.labels)
        others = [
            tuple(map(torch.cat, zip(*parts[:i], *parts[i + 1 :], strict=True)))
            for i in range(len(parts))
        ]
        loss = risk + adversary + _mean_loss(self.adversaries, batch, own)
        loss = loss + _mean_loss(self.teachers, batch, others)
        metrics = {"loss": loss, "risk": risk, "adversary": adversary}
        yield Update(loss, metrics, moves=(MAIN, "adversaries"))


def class_balanced_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """CE*."""
    counts = F.one_hot(labels, logits.shape[1]).sum(dim=0)
    return F.cross_entropy(logits, labels, 1 / counts.clamp(min=1))


def _mean_loss(classifiers: nn.ModuleList, batch: Batch, parts: list[tuple[Tensor, ...]]) -> Tensor:
    losses = [
        class_balanced_loss(classifiers[source](features), labels)
        for source, (features, labels) in zip(batch.sources, parts, strict=True)
    ]
    return torch.stack(losses).mean()
