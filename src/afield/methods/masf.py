"""Model-agnostic learning of semantic features (Dou et al., 2019).

One domain b is held back, T is the loss of the others, and θ' = θ − η clip(∇T), where clip limits
each tensor's norm to 2. At θ':

    G = mean_{i≠b} Σ_c ½ (KL(s_ic ‖ s_bc) + KL(s_bc ‖ s_ic)) / C,  over the classes in both
    s_ic = softmax(the mean logits of domain i's class c / 2)
    Q = the semi-hard triplet loss of a metric network, on a third of each domain's batch

Three optimizers step from the same weights: the network's on T, another on clip(∇(G + β Q)), and
the metric network's on β Q.
"""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.contract import MAIN, Batch, Group, Method, Needs, Update
from afield.methods.contrastive import semi_hard_triplet
from afield.methods.gradients import gradients_of
from afield.methods.layers import mlp
from afield.methods.lookahead import Lookahead

_LARGEST_NORM, _TEMPERATURE = 2.0, 2.0


class MASF(Method):
    class Settings:
        inner_lr: float = setting(1e-5, "Rate of the trial step, η", at_least=0)
        metric_weight: float = setting(0.005, "Weight of the triplet loss, β", at_least=0)
        margin: float = setting(10.0, "Its margin", at_least=0)

    needs = Needs(sources=2, by_domain=True)

    def setup(self) -> None:
        self.metric = mlp(self.feature_width(), 1024, 256, activation=nn.LeakyReLU)
        self.metric.append(nn.LeakyReLU())

    def groups(self) -> Mapping[str, Group]:
        network = Group([self.backbone, self.head])
        return {MAIN: network, "meta": network, "metric": Group([self.metric])}

    def updates(self, batch: Batch) -> Iterator[Update]:
        settings, network = self.settings, [self.backbone, self.head]
        parts = batch.by_domain(batch.images, batch.labels)
        parts.pop(held := int(batch.rng.integers(len(parts))))
        images, labels = map(torch.cat, zip(*parts, strict=True))
        risk = F.cross_entropy(self(images), labels)
        ahead = Lookahead(network, risk, lambda _, slope: settings.inner_lr * clipped(slope))

        features = ahead(self.backbone, batch.images)
        others = batch.by_domain(ahead(self.head, features), batch.labels)
        test = others.pop(held)
        alignment = torch.stack([confusion_gap(*other, *test) for other in others]).mean()
        some = max(batch.sizes[0] // 3, 2)
        sample, labels = (
            torch.cat([own[:some] for own in each.split(batch.sizes)])
            for each in (features, batch.labels)
        )
        triplet = semi_hard_triplet(self.metric(sample), labels, settings.margin)
        meta = alignment + settings.metric_weight * triplet
        slopes = gradients_of(meta, self)

        yield Update(ahead.stand_in, {"loss": risk, "alignment": alignment, "triplet": triplet})
        own: dict[Tensor, Tensor] = {
            weight: slopes.pop(weight) for weight in self.metric.parameters()
        }
        yield Update.from_gradients(triplet, own, metrics={}, moves="metric")
        slopes = {weight: clipped(slope) for weight, slope in slopes.items()}
        yield Update.from_gradients(meta, slopes, metrics={}, moves="meta")


def clipped(gradient: Tensor) -> Tensor:
    return gradient * (_LARGEST_NORM / gradient.norm()).clamp(max=1)


def confusion_gap(logits: Tensor, labels: Tensor, other: Tensor, other_labels: Tensor) -> Tensor:
    """One domain's term of G."""
    (first, in_first), (second, in_second) = (
        _confusion(logits, labels),
        _confusion(other, other_labels),
    )
    divergences = ((first.exp() - second.exp()) * (first - second)).sum(dim=1) / 2
    return (divergences * (in_first & in_second)).mean()


def _confusion(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """log s for each class, and whether the class is there."""
    members = F.one_hot(labels, logits.shape[1]).T.to(logits.dtype)
    counts = members.sum(dim=1)
    means = members @ logits / counts.clamp(min=1)[:, None]
    return (means / _TEMPERATURE).log_softmax(dim=1), counts > 0
