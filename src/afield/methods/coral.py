"""Correlation alignment (Sun and Saenko, 2016), in DomainBed's form.

    loss = mean_i L_i + γ · mean_{i<j} D_ij
    D_ij = mean (μ_i − μ_j)² + mean (Σ_i − Σ_j)²

μ and Σ are the mean and the unbiased covariance of a domain's features.
"""

from torch import Tensor

from afield.methods.alignment import Alignment
from afield.methods.contract import Needs


class CORAL(Alignment):
    needs = Needs(batch_size=2, by_domain=True)

    @staticmethod
    def distance(first: Tensor, second: Tensor) -> Tensor:
        means = (first.mean(dim=0) - second.mean(dim=0)).square().mean()
        return means + (_covariance(first) - _covariance(second)).square().mean()


def _covariance(features: Tensor) -> Tensor:
    centred = features - features.mean(dim=0)
    return centred.T @ centred / (len(features) - 1)
