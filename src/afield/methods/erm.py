"""Empirical risk minimisation (Vapnik, 1998): the cross-entropy of the joined batch."""

from collections.abc import Iterator

from afield.methods.contract import Batch, Method, Update


class ERM(Method):
    multi_label = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        yield Update(batch.loss(self(batch.images)))

    def is_separable(self) -> bool:
        return type(self).updates is ERM.updates
