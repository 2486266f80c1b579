"""CausIRL (Chevalley et al., 2022): two random mixtures of the domains must look alike.

Each domain's batch is cut at a random place. The fronts are joined, and so are the backs:

    loss = mean_i L_i + γ · D(fronts, backs)

D is CORAL's distance. There is no penalty if either side has fewer than two images.
"""

from collections.abc import Iterator

import torch

from afield.methods.alignment import Alignment
from afield.methods.contract import Batch, Needs, Update
from afield.methods.coral import CORAL


class CausIRLCORAL(Alignment):
    needs = Needs(batch_size=2, by_domain=True)
    distance = staticmethod(CORAL.distance)

    multi_label = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        features = self.features(batch.images)
        risk = batch.losses_by_domain(self.head(features)).mean()
        cut = [
            own.tensor_split([batch.rng.integers(len(own))]) for own in features.split(batch.sizes)
        ]
        fronts, backs = map(torch.cat, zip(*cut, strict=True))
        penalty = self.distance(fronts, backs) if min(len(fronts), len(backs)) > 1 else 0.0
        loss = risk + self.settings.mmd_gamma * penalty
        yield Update(loss, {"loss": loss, "risk": risk, "penalty": penalty})
