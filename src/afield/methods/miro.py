"""Mutual information regularisation with an oracle (Cha et al., 2022).

z are the activations after each stage of the backbone, and z⁰ those of a frozen copy of its start.

    loss = CE + λ Σ_stages ½ mean((z − z⁰)² / σ² + log σ²)

σ² is learnt for each channel, from 0.1 and at ten times the rate.
"""

import math
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.activations import record, record_only, shapes_of, stages_of
from afield.methods.contract import MAIN, Batch, Group, Method, Needs, Update
from afield.methods.layers import Frozen

_FIRST_VARIANCE, _LEAST_VARIANCE = 0.1, 1e-5


class MIRO(Method):
    class Settings:
        miro_lambda: float = setting(
            0.1, "Weight of the penalty, λ", at_least=0, search=lambda r: r.choice([0.01, 0.1, 1.0])
        )

    needs = Needs(activations=True)

    def setup(self) -> None:
        self.start = Frozen(self.backbone)
        first = math.log(math.expm1(_FIRST_VARIANCE - _LEAST_VARIANCE))
        shapes = shapes_of(self.backbone, stages_of(self.backbone))
        self.spreads = nn.ParameterList(torch.full(shape[-1:], first) for shape in shapes)

    def groups(self) -> Mapping[str, Group]:
        variances = Group([self.spreads], 10 * self.task.lr)
        return {MAIN: Group([self.backbone, self.head]), "variances": variances}

    multi_label = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        targets = self.targets(batch.images)
        features, activations = record(self.backbone, stages_of(self.backbone), batch.images)
        terms = []
        for own, target, spread in zip(activations, targets, self.spreads, strict=True):
            variance = F.softplus(spread) + _LEAST_VARIANCE
            errors = (own - target).square().mean(dim=tuple(range(own.ndim - 1)))
            terms.append((errors / variance + variance.log()).mean() / 2)
        risk, penalty = batch.loss(self.head(features)), torch.stack(terms).sum()
        loss = risk + self.settings.miro_lambda * penalty
        metrics = {"loss": loss, "risk": risk, "penalty": penalty}
        yield Update(loss, metrics, moves=(MAIN, "variances"))

    @torch.no_grad()
    def targets(self, images: Tensor) -> list[Tensor]:
        """z⁰, of the patches that the backbone's next pass will keep."""
        start, device = self.start.module, images.device
        if dropping := getattr(start.network, "patch_drop", None):
            dropping.train()
        with torch.random.fork_rng([] if images.is_cpu else [device], device_type=device.type):
            return record_only(start, stages_of(start), images)
