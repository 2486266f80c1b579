"""What CORAL and MMD share:  loss = mean_i L_i + γ · mean_{i<j} D(f_i, f_j)."""

from collections.abc import Iterator
from itertools import combinations

from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Update


class Alignment(Method):
    """Base class for feature alignment. Subclasses define the `distance` between two domains."""

    class Settings:
        mmd_gamma: float = setting(
            1.0, "Weight of the distance, γ", at_least=0, search=lambda r: 10 ** r.uniform(-1, 1)
        )

    @staticmethod
    def distance(first: Tensor, second: Tensor) -> Tensor:
        raise NotImplementedError

    multi_label = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        features = self.features(batch.images)
        risk = batch.losses_by_domain(self.head(features)).mean()
        distances = [self.distance(*pair) for pair in combinations(features.split(batch.sizes), 2)]
        penalty = sum(distances) / max(len(distances), 1)
        loss = risk + self.settings.mmd_gamma * penalty
        yield Update(loss, {"loss": loss, "risk": risk, "penalty": penalty})
