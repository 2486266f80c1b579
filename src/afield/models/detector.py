"""An anomaly score from patch features and a coreset, after PatchCore (Roth et al., 2022)."""

import math
from contextlib import suppress
from threading import get_ident
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.sizes import grid_of
from afield.errors import AfieldError
from afield.models.backbone import Backbone
from afield.models.dry_run import dry_run
from afield.models.spec import BackboneSpec
from afield.styles.layout import find_layout

# Both were chosen on the field suite's cracks: see docs/results.md.
_DEPTH = 0.75  # Later blocks describe the whole image rather than the patch.
_WORST = 0.05  # The fraction of an image's patches that its score is the mean of.


class PatchBackbone(Backbone):
    """Its feature is the pooled one, with the image's novelty as one more column.

    A patch's distance is 1 − cosine to the nearest row of `coreset`, over `usual_distance`.
    """

    coreset: Tensor
    usual_distance: Tensor

    def __init__(self, network: nn.Module, spec: BackboneSpec) -> None:
        super().__init__(network, spec)
        self._layer, self._prefix = self._patch_layer()
        patches = dry_run(self, lambda x: self.with_patches(x)[1], spec.image_size)
        self.num_patches, width = patches[0, ..., 0].numel(), patches.shape[-1]
        self.register_buffer("coreset", patches.new_zeros(spec.coreset, width))
        self.register_buffer("usual_distance", patches.new_ones(()))
        self.num_features += 1

    def forward(self, images: Tensor) -> Tensor:
        if not hasattr(self, "coreset"):  # `Backbone` is measuring the pooled feature.
            return super().forward(images)
        pooled, patches = self.with_patches(images)
        return torch.cat([pooled, image_score(self.distances(patches))[:, None]], dim=1)

    def with_patches(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled features, and those of the patches: batch × rows × columns × width."""
        thread, outputs = get_ident(), []

        def keep(module: nn.Module, inputs: Any, output: Tensor) -> None:
            if get_ident() == thread:  # Other threads may be using the same layer.
                outputs.append(output)

        with self.network.get_submodule(self._layer).register_forward_hook(keep):
            pooled = super().forward(images)
        output = outputs[0].float()
        if self._prefix is None:
            patches = F.avg_pool2d(output, 3, 1, 1, count_include_pad=False).permute(0, 2, 3, 1)
        else:
            tokens = getattr(self.network, "norm", nn.Identity())(output[:, self._prefix :])
            patches = tokens.unflatten(1, grid_of(int(tokens.shape[1]), self.spec.image_size))
        return pooled, F.normalize(patches, dim=-1)

    def distances(self, patches: Tensor) -> Tensor:
        """batch × rows × columns."""
        return (1 - (patches @ self.coreset.T).amax(dim=-1)).clamp(min=0) / self.usual_distance

    def _patch_layer(self) -> tuple[str, int | None]:
        """Its name, and the number of tokens before the patches, or None for a CNN's maps."""
        names = {module: name for name, module in self.network.named_modules()}
        if stages := self.convolution_stages():
            return names[stages[-1]], None
        with suppress(AfieldError):
            layout = find_layout(self.network)
            if getattr(self.network, "output_fmt", "NCHW") == "NCHW":
                block = layout.blocks[math.ceil(_DEPTH * len(layout.blocks)) - 1]
                return names[block], layout.prefix_tokens
        raise AfieldError(
            f"An anomaly detector needs patch features, which afield cannot take from "
            f"{self.spec.name}. Use a ViT or one of timm's CNNs as --backbone."
        )


def image_score(distances: Tensor) -> Tensor:
    """The mean distance of each image's most distant patches."""
    distances = distances.flatten(1)
    return distances.topk(max(1, round(_WORST * distances.shape[1]))).values.mean(dim=1)


def greedy_coreset(points: Tensor, size: int) -> Tensor:
    """The indices of `size` rows, each the farthest from those before it (Gonzalez, 1985)."""
    if size >= len(points):
        return torch.arange(len(points), device=points.device)
    squares = points.square().sum(dim=1)
    nearest, chosen = torch.full_like(squares, torch.inf), squares.new_zeros(size, dtype=torch.long)
    for step in range(1, size):
        last = chosen[step - 1]
        distances = torch.addmv(squares, points, points[last], alpha=-2) + squares[last]
        nearest = torch.minimum(nearest, distances)
        chosen[step] = nearest.argmax()
    return chosen
