"""MetaReg (Balaji et al., 2018): learning the L1 penalty under which a head suits another domain.

R(W) = Σ φ |W|, with φ shaped like the head. It starts at 0 and never falls below.

1. The backbone and a head W_i for each source minimise the mean of the L_i. After each step, for
   two random domains a and b, V is W_a after l steps of SGD on L_a + R, and φ takes a step of
   SGD on L_b(V).
2. Training starts again from the first weights, and minimises CE + R(head).
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.layers import Frozen, as_matrix, head_gradient, with_ones


class MetaReg(Method):
    class Settings:
        meta_share: float = setting(0.4, "Fraction of the run that learns φ", at_least=0, below=1)
        inner_steps: int = setting(20, "Steps that lead to V, l", at_least=1)
        inner_lr: float = setting(1e-3, "Their learning rate", at_least=0)
        meta_lr: float = setting(1e-3, "Learning rate of φ", at_least=0)

    needs = Needs(sources=2, by_domain=True)
    strengths: Tensor

    def setup(self) -> None:
        self.start = Frozen(self.backbone)
        self.heads: Any = nn.ModuleList(
            copy.deepcopy(self.head) for _ in range(self.task.num_domains)
        )
        self.register_buffer("strengths", torch.zeros_like(as_matrix(self.head)))

    def phases(self) -> Sequence[int]:
        return [int(self.settings.meta_share * self.task.steps)]

    def updates(self, batch: Batch) -> Iterator[Update]:
        (restart,) = self.phases()
        if batch.step < restart:
            yield from self._learn_the_penalty(batch)
            return
        if batch.step == restart:
            self.backbone.load_state_dict(self.start.module.state_dict())
        risk = F.cross_entropy(self(batch.images), batch.labels)
        sizes = torch.cat([self.head.weight, self.head.bias[:, None]], dim=1).abs()
        penalty = (self.strengths * sizes).sum()
        metrics = {"loss": risk + penalty, "risk": risk, "penalty": penalty}
        yield Update(risk + penalty, metrics, reset_optimizer=batch.step == restart)

    def _learn_the_penalty(self, batch: Batch) -> Iterator[Update]:
        for head in self.heads if batch.step == 0 else ():  # It may have been fitted.
            head.load_state_dict(self.head.state_dict())
        heads = [self.heads[source] for source in batch.sources]
        parts = batch.by_domain(self.features(batch.images), batch.labels)
        logits = [head(features) for head, (features, _) in zip(heads, parts, strict=True)]
        yield Update(F.cross_entropy(torch.cat(logits), batch.labels))

        a, b = batch.rng.permutation(len(parts))[:2]
        (inputs, labels), (test_inputs, test_labels) = (
            (with_ones(features.detach()), labels) for features, labels in (parts[a], parts[b])
        )
        strengths, moved = self.strengths.clone().requires_grad_(), as_matrix(heads[a])
        for _ in range(self.settings.inner_steps):
            slope = head_gradient(moved, inputs, labels) + strengths * moved.sign()
            moved = moved - self.settings.inner_lr * slope
        test_loss = F.cross_entropy(test_inputs @ moved.T, test_labels)
        (slope,) = torch.autograd.grad(test_loss, strengths)
        self.strengths.sub_(self.settings.meta_lr * slope).clamp_(min=0)
