"""IRM with an information bottleneck (Ahuja et al., 2021): IRM's loss plus IB-ERM's penalty.

Each penalty has its own T, and at each the optimizer starts afresh.
"""

from collections.abc import Iterator

from afield.methods.contract import Batch, Update
from afield.methods.ib_erm import IBERM, with_bottleneck
from afield.methods.irm import IRM


class IBIRM(IRM):
    class Settings(IBERM.Settings, IRM.Settings):
        pass

    def updates(self, batch: Batch) -> Iterator[Update]:
        features = self.features(batch.images)
        yield with_bottleneck(self, self.irm_update(self.head(features), batch), features, batch)
