"""Meta domain-specific and domain-invariant features (Bui et al., 2021), as its authors train it.

Two backbones give a (invariant) and s (specific), and the head classifies [a, s]. Two updates:

1. Everything minimises  CE + domain CE on a, behind a gradient reversal + domain CE on s + Q,
   where Q = mean over images of mean(a²) · mean(s²), with a and s centred over the batch.
2. The specific backbone and the head take a first-order MLDG step, each domain being the
   meta-test of all the others once.
"""

import copy
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.methods.contract import MAIN, Batch, Group, Method, Needs, Update
from afield.methods.gradients import scale_gradient
from afield.methods.lookahead import Lookahead, adam_step


class MDSDI(Method):
    needs = Needs(sources=2, by_domain=True)
    training_only = ("discriminator", "domain_head")
    prefers = {"model.dropout": 0.5}

    def setup(self) -> None:
        width, domains = self.backbone.num_features, self.task.num_domains
        self.specific = copy.deepcopy(self.backbone)
        self.domain_head = nn.Linear(width, domains)
        self.discriminator = nn.Sequential(
            *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
            nn.Linear(width, domains),
        )

    def feature_width(self) -> int:
        return 2 * self.backbone.num_features

    def features(self, images: Tensor) -> Tensor:
        return torch.cat([self.backbone(images), self.specific(images)], dim=1)

    def groups(self) -> Mapping[str, Group]:
        return {MAIN: Group([self]), "meta": Group([self.specific, self.head])}

    def updates(self, batch: Batch) -> Iterator[Update]:
        features = self.features(batch.images)
        invariant, specific = features.chunk(2, dim=1)
        reversed_gradient = scale_gradient(invariant, -1)
        terms = {
            "risk": F.cross_entropy(self.head(features), batch.labels),
            "adversary": F.cross_entropy(self.discriminator(reversed_gradient), batch.domains),
            "domain": F.cross_entropy(self.domain_head(specific), batch.domains),
            "entanglement": entanglement(invariant, specific),
        }
        loss = torch.stack(list(terms.values())).sum()
        yield Update(loss, {"loss": loss, **terms})
        yield from self._meta_updates(batch)

    def _meta_updates(self, batch: Batch) -> Iterator[Update]:
        with torch.no_grad():
            parts = batch.by_domain(batch.images, self.backbone(batch.images), batch.labels)
        for test, (test_images, test_invariant, test_labels) in enumerate(parts):
            others = parts[:test] + parts[test + 1 :]
            images, invariant, labels = (torch.cat(column) for column in zip(*others, strict=True))
            logits = self.head(torch.cat([invariant, self.specific(images)], dim=1))
            train_loss = F.cross_entropy(logits, labels)
            ahead = Lookahead([self.specific, self.head], train_loss, adam_step(self.task))
            features = torch.cat([test_invariant, ahead(self.specific, test_images)], dim=1)
            test_loss = F.cross_entropy(ahead(self.head, features), test_labels)
            yield Update(
                (ahead.stand_in + test_loss) / len(parts),
                {"meta_loss": train_loss + test_loss},
                moves="meta",
                accumulate=test < len(parts) - 1,
            )


def entanglement(invariant: Tensor, specific: Tensor) -> Tensor:
    """Q: the mean squared outer product of each image's two features, without building it."""
    first, second = (
        (each - each.mean(dim=0)).square().mean(dim=1) for each in (invariant, specific)
    )
    return (first * second).mean()
