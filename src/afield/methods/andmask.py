"""AND-mask (Parascandolo et al., 2021): a weight moves only where the domains agree on the sign.

With g_i the gradient of L_i, entry by entry, c = |mean_i sign g_i| and m = [c ≥ τ]. The optimizer
gets  m · mean_i g_i / (the mean of m over the tensor).
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.gradients import gradients_of


class ANDMask(Method):
    class Settings:
        tau: float = setting(
            1.0, "Least agreement, τ", at_least=0, at_most=1, search=lambda r: r.uniform(0.5, 1)
        )

    needs = Needs(sources=2, by_domain=True)

    def updates(self, batch: Batch) -> Iterator[Update]:
        losses, by_domain = [], []
        for images, labels in batch.by_domain(batch.images, batch.labels):
            losses.append(F.cross_entropy(self(images), labels))
            by_domain.append(gradients_of(losses[-1], self))
        gradients = {
            weight: self.masked(torch.stack([own.pop(weight) for own in by_domain]))
            for weight in list(by_domain[0])
        }
        yield Update.from_gradients(torch.stack(losses).mean(), gradients)

    def masked(self, gradients: Tensor) -> Tensor:
        """One tensor's gradient, from those of the domains."""
        mask = self.mask(gradients.sign().mean(dim=0).abs(), gradients)
        return mask * gradients.mean(dim=0) / (mask.mean() + 1e-10)

    def mask(self, agreement: Tensor, gradients: Tensor) -> Tensor:
        return (agreement >= self.settings.tau).to(gradients.dtype)
