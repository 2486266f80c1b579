"""Adaptive risk minimisation (Zhang et al., 2021), with a context network.

    loss = CE(head(backbone([x, mean over x's group of context(x)])))

A group is a run of B images of one domain; at inference, the whole batch if B does not divide it.
The context network is trained. DomainBed leaves it at its random start.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.methods.contract import Batch, Method, Needs, Update


class ARM(Method):
    needs = Needs(by_domain=True)
    depends_on_batch = True
    prefers = {"train.batch_size": 8}

    def setup(self) -> None:
        self.backbone.add_input_channel()
        self.context = nn.Sequential(
            nn.Conv2d(3, 64, 5, padding=2),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.Conv2d(64, 64, 5, padding=2),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.Conv2d(64, 1, 5, padding=2),
        )

    def features(self, images: Tensor) -> Tensor:
        size = self.task.batch_size
        return self._in_context(images, len(images) if len(images) % size else size)

    def updates(self, batch: Batch) -> Iterator[Update]:
        logits = self.head(self._in_context(batch.images, batch.sizes[0]))
        yield Update(F.cross_entropy(logits, batch.labels))

    def _in_context(self, images: Tensor, group_size: int) -> Tensor:
        contexts = self.context(images).unflatten(0, (-1, group_size)).mean(dim=1)
        channel = contexts.repeat_interleave(group_size, dim=0)
        return self.backbone(torch.cat([images, channel], dim=1))
