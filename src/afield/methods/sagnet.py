"""Style-agnostic networks (Nam et al., 2021), on pooled features as in DomainBed.

An image's style is the mean and variance across its feature's entries; the rest is content. Three
passes, each with a forward pass and a random partner of its own:

1. With styles mixed, CE of the content head moves it and the backbone.
2. With the partner's content, CE of the style head moves that head.
3. With the partner's content, w · mean(−log softmax) of the style head moves the backbone.
"""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.contract import Batch, Group, Method, Update
from afield.runtime.tensors import to_device

_EPSILON = 1e-5


class SagNet(Method):
    class Settings:
        sag_w_adv: float = setting(
            0.1, "Adversarial loss weight, w", at_least=0, search=lambda r: 10 ** r.uniform(-2, 1)
        )

    def setup(self) -> None:
        self.style_head = nn.Linear(self.backbone.num_features, self.task.num_classes)

    def groups(self) -> Mapping[str, Group]:
        return {name: Group([module]) for name, module in self.named_children()}

    def updates(self, batch: Batch) -> Iterator[Update]:
        images, labels = batch.images, batch.labels

        def partners() -> Tensor:
            return to_device(batch.rng.permutation(len(labels)), labels.device)

        own_weight = to_device(batch.rng.random((len(labels), 1)).astype("float32"), labels.device)
        mixed = swap_style(self.features(images), partners(), own_weight)
        loss = F.cross_entropy(self.head(mixed), labels)
        yield Update(loss, {"content_loss": loss}, moves=("backbone", "head"))

        with torch.no_grad():
            styles = swap_content(self.features(images), partners())
        loss = F.cross_entropy(self.style_head(styles), labels)
        yield Update(loss, {"style_loss": loss}, moves="style_head")

        logits = self.style_head(swap_content(self.features(images), partners()))
        loss = -self.settings.sag_w_adv * logits.log_softmax(dim=1).mean()
        yield Update(loss, {"adversarial_loss": loss}, moves="backbone")


def swap_style(features: Tensor, partners: Tensor, own_weight: Tensor) -> Tensor:
    content, mean, variance = _decompose(features)
    mean, variance = (torch.lerp(own[partners], own, own_weight) for own in (mean, variance))
    return content * (variance + _EPSILON).sqrt() + mean


def swap_content(features: Tensor, partners: Tensor) -> Tensor:
    content, mean, variance = _decompose(features)
    return content[partners].detach() * (variance + _EPSILON).sqrt() + mean


def _decompose(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(features, dim=1, keepdim=True)
    return (features - mean) / (variance + _EPSILON).sqrt(), mean, variance
