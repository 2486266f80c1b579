"""Domain-specific aggregation modules (D'Innocente and Caputo, 2018).

Each source has a branch beside the backbone, over the outputs z_k of its blocks:

    a_1 = z_1,    a_k = ReLU(conv1×1(dropout [a_(k−1), z_k])),  twice as wide as z_k

The mean of the last a is classified. An image trains only its own domain's branch, and inference
takes the mean of all branches' logits. The head holds their classifiers side by side, with one
bias. On a transformer, z_k is the class token.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.activations import blocks_of, prefix_tokens, record
from afield.methods.contract import Batch, Method, Needs, Update
from afield.models.dry_run import dry_run


class DSAM(Method):
    class Settings:
        dropout: float = setting(0.5, "Dropout in the branches", at_least=0, below=1)

    needs = Needs(activations=True, max_sources=8)
    # A probe of all branches together would suit none of them alone.
    prefers = {"head.fit": False}

    def setup(self) -> None:
        size, domains = self.backbone.spec.image_size, self.task.num_domains
        shapes = [each.shape[1:] for each in dry_run(self.backbone, self.block_outputs, size)]  # type: ignore[arg-type]
        self.branches = nn.ModuleList(Branch(shapes, self.settings.dropout) for _ in range(domains))
        self.head = nn.Linear(self.feature_width(), self.task.num_classes)

    def feature_width(self) -> int:
        return sum(branch.width for branch in getattr(self, "branches", ())) or 1

    def block_outputs(self, images: Tensor) -> list[Tensor]:
        """The z_k, as batch × height × width × channels."""
        blocks = blocks_of(self.backbone)
        features, outputs = record(self.backbone, blocks, images)
        if outputs[-1].ndim == 3:
            has_class_token = prefix_tokens(self.backbone, blocks[-1])
            outputs = [(z[:, 0] if has_class_token else z.mean(1))[:, None, None] for z in outputs]
        elif outputs[-1].shape[-1] == features.shape[1]:
            return outputs
        return [*outputs, features[:, None, None]]  # More than pooling follows the last block.

    def features(self, images: Tensor) -> Tensor:
        outputs = self.block_outputs(images)
        return torch.cat([branch(outputs) for branch in self.branches], dim=1) / len(self.branches)

    def updates(self, batch: Batch) -> Iterator[Update]:
        parts = batch.by_domain(*self.block_outputs(batch.images))
        classifiers = self.head.weight.chunk(len(self.branches), dim=1)
        logits = [
            F.linear(self.branches[source](outputs), classifiers[source], self.head.bias)
            for source, outputs in zip(batch.sources, parts, strict=True)
        ]
        yield Update(F.cross_entropy(torch.cat(logits), batch.labels))


class Branch(nn.Module):
    """One source's aggregation modules. With channels last, a 1 × 1 convolution is linear."""

    def __init__(self, shapes: Sequence[Sequence[int]], dropout: float) -> None:
        super().__init__()
        self.dropout, self.width = dropout, shapes[0][-1]
        self.reductions, self.nodes = nn.ModuleList(), nn.ModuleList()
        for before, (*size, channels) in pairwise(shapes):
            shrinks = list(before[:-1]) != size
            self.reductions.append(_layer(self.width, self.width) if shrinks else nn.Identity())
            self.nodes.append(_layer(self.width + channels, 2 * channels))
            self.width = 2 * channels

    def forward(self, outputs: Sequence[Tensor]) -> Tensor:
        state = outputs[0]
        for reduction, node, output in zip(self.reductions, self.nodes, outputs[1:], strict=True):
            joined = torch.cat([reduction(_shrunk(state, output.shape[1:3])), output], dim=-1)
            kept = F.dropout(torch.ones_like(joined[:, :1, :1]), self.dropout, self.training)
            state = node(joined * kept)
        return F.dropout(state.mean(dim=(1, 2)), self.dropout, self.training)


def _layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU())


def _shrunk(maps: Tensor, size: Sequence[int]) -> Tensor:
    """The places that a strided 1 × 1 convolution would see, or the mean if one place is left."""
    if maps.shape[1:3] == size:
        return maps
    if size[0] == 1:
        return maps.mean(dim=(1, 2), keepdim=True)
    return F.interpolate(maps.movedim(-1, 1), tuple(size)).movedim(1, -1)
