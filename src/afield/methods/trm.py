"""Transfer risk minimisation (Xu and Jaakkola, 2021): each domain's best head must suit the rest.

ERM until step T. From then on, each source's own head h_i first takes 30 steps of SGD on its
domain's features. With P_i = Σ_{j≠i} a_ij CE(h_i(f_j)), and H the Hessian of h_i's own loss,

    v_i = Σ_{k=0..10} (I − H)^k ∇P_i,  a constant, cut short once an entry exceeds 10 in size
    loss = CE + mean_i (P_i − λ v_i · ∇CE(h_i(f_i)))

Both gradients are in h_i's weight. Then a_ij ← a_ij exp(η a_ij CE(h_i(f_j))), renormalised.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.layers import as_matrix, head_gradient, with_ones
from afield.methods.milestones import milestone, step_of

_HEAD_STEPS = 30
_TERMS, _LARGEST_ENTRY = 10, 10.0


class TRM(Method):
    class Settings:
        cos_lambda: float = setting(
            1e-4, "Weight of the matching, λ", at_least=0, search=lambda r: 10 ** r.uniform(-5, 0)
        )
        iters: int | None = milestone(
            200, "Steps of ERM, T", search=lambda r: int(10 ** r.uniform(0, 4))
        )
        groupdro_eta: float = setting(
            0.01, "Step size of the a_ij, η", at_least=0, search=lambda r: 10 ** r.uniform(-3, -1)
        )
        head_lr: float = setting(0.1, "Rate of the h_i; large features need less", at_least=0)

    needs = Needs(sources=2, by_domain=True)
    heads: Tensor
    log_weights: Tensor

    def setup(self) -> None:
        domains, sizes = self.task.num_domains, (self.feature_width(), self.task.num_classes)
        heads = [as_matrix(nn.Linear(*sizes)) for _ in range(domains)]
        self.register_buffer("heads", torch.stack(heads))
        self.register_buffer("log_weights", torch.zeros(domains, domains))

    def updates(self, batch: Batch) -> Iterator[Update]:
        features = self.features(batch.images)
        loss = risk = F.cross_entropy(self.head(features), batch.labels)
        if batch.step >= step_of(self, "iters"):
            count = len(batch.sizes)
            inputs, labels = (x.unflatten(0, (count, -1)) for x in (features, batch.labels))
            loss = risk + self.transfer_risk(with_ones(inputs), labels, batch.present_domains())
        yield Update(loss, {"loss": loss, "risk": risk})

    def transfer_risk(self, inputs: Tensor, labels: Tensor, present: Tensor) -> Tensor:
        """`inputs` and `labels` are by domain."""
        heads = self.heads[present]
        for _ in range(_HEAD_STEPS):
            slopes = head_gradient(heads, inputs.detach(), labels)
            heads = heads - self.settings.head_lr * slopes
        self.heads[present] = heads

        pairs, count = (present[:, None], present), len(present)
        weights = self.log_weights[pairs].fill_diagonal_(-torch.inf).softmax(dim=1)
        logits = torch.einsum("icd,jbd->icjb", heads, inputs)
        losses = F.cross_entropy(logits, labels.expand(count, -1, -1), reduction="none")
        terms = weights * losses.mean(dim=2)
        self.log_weights[pairs] += self.settings.groupdro_eta * terms.detach()

        with torch.no_grad():
            slopes = torch.einsum(
                "ij,ijcd->icd", weights, head_gradient(heads[:, None], inputs, labels)
            )
            probabilities = (inputs @ heads.mT).softmax(dim=-1)
            directions = neumann_series(slopes[..., :-1], inputs[..., :-1], probabilities)
        matching = (directions * head_gradient(heads, inputs, labels)[..., :-1]).sum()
        return (terms.sum() - self.settings.cos_lambda * matching) / count


def neumann_series(slopes: Tensor, features: Tensor, probabilities: Tensor) -> Tensor:
    """Each v_i, with H in closed form from the features and their probabilities under h_i."""
    total = term = slopes
    for _ in range(_TERMS):
        change = features @ term.mT
        change = probabilities * (change - (probabilities * change).sum(dim=-1, keepdim=True))
        term = term - change.mT @ features / features.shape[1]
        total = total + term
        term = term * (total.abs().amax(dim=(1, 2), keepdim=True) <= _LARGEST_ENTRY)
    return total
