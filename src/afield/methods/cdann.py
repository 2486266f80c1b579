"""Conditional DANN (Li et al., 2018), in DomainBed's form: DANN with

    u = f + embedding(y),    A = Σ CE(discriminator(u), domain) / (n_y K)

n_y counts the batch's images of class y, and K is its largest label plus 1.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from afield.methods.dann import DANN


class CDANN(DANN):
    def setup(self) -> None:
        super().setup()
        self.class_embedding = nn.Embedding(self.task.num_classes, self.backbone.num_features)

    def evidence(self, features: Tensor, labels: Tensor) -> Tensor:
        return features + self.class_embedding(labels)

    def reduce(self, losses: Tensor, labels: Tensor) -> Tensor:
        counts = F.one_hot(labels, self.task.num_classes).sum(dim=0)
        return (losses / (counts[labels] * (labels.max() + 1))).sum()
