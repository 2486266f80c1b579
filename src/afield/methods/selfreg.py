"""Self-supervised contrastive regularisation (Kim et al., 2021).

With logits o, projections p of the features f, λ ~ Beta(0.5, 0.5), and two permutations π and σ
that stay within each class:

    R1 = MSE(o, o_π) + 0.3 MSE(f, p_π)
    R2 = the same towards λ (·)_π + (1 − λ) (·)_σ
    loss = CE + min(CE, 1) · (λ R1 + (1 − λ) R2)

The projector is trained, as in the authors' code. DomainBed leaves it at its random start.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.methods.contract import Batch, Method, Needs, Update
from afield.runtime.tensors import to_device

_FEATURE_WEIGHT = 0.3


class SelfReg(Method):
    needs = Needs(batch_size=2)  # For the projector's batch norm.

    def setup(self) -> None:
        width = self.backbone.num_features
        hidden = width if width == 2048 else 2 * width
        self.projector = nn.Sequential(
            *(nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, width), nn.BatchNorm1d(width)),
        )

    def updates(self, batch: Batch) -> Iterator[Update]:
        features = self.features(batch.images)
        logits, projections = self.head(features), self.projector(features)
        weight = float(batch.rng.beta(0.5, 0.5))
        first, second = (classmates(batch.labels, batch.rng) for _ in range(2))

        def distance(weight_of_first: float) -> Tensor:
            logit_target, feature_target = (
                torch.lerp(rows[second], rows[first], weight_of_first)
                for rows in (logits, projections)
            )
            feature_distance = F.mse_loss(features, feature_target)
            return F.mse_loss(logits, logit_target) + _FEATURE_WEIGHT * feature_distance

        risk = F.cross_entropy(logits, batch.labels)
        penalty = weight * distance(1.0) + (1 - weight) * distance(weight)
        loss = risk + risk.detach().clamp(max=1) * penalty
        yield Update(loss, {"loss": loss, "risk": risk, "penalty": penalty})


def classmates(labels: Tensor, rng: np.random.Generator) -> Tensor:
    """A random permutation that moves each image within its class."""
    shuffled = to_device(rng.permutation(len(labels)), labels.device)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    return torch.empty_like(labels).scatter(0, labels.argsort(stable=True), by_class)
