"""Empirical risk minimisation (Vapnik, 1998): the cross-entropy of the joined batch."""

from collections.abc import Iterator

import torch.nn.functional as F

from afield.methods.contract import Batch, Method, Update


class ERM(Method):
    def updates(self, batch: Batch) -> Iterator[Update]:
        yield Update(F.cross_entropy(self(batch.images), batch.labels))

    def is_separable(self) -> bool:
        return type(self).updates is ERM.updates
