"""Attention maps and Grad-CAM, as coarse grids over the whole image."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from afield.config.sizes import grid_of
from afield.errors import AfieldError
from afield.inference.extract import evaluating
from afield.models.classifier import ClassifierModule
from afield.models.detector import PatchBackbone
from afield.styles.layout import ClassTokenProbe, TransformerLayout, find_layout


@dataclass(frozen=True)
class Map:
    kind: Literal["attention", "relation", "activation", "anomaly", "tiles"]
    grid: np.ndarray
    limits: tuple[float, float] | None = None  # Of the colour scale; by default the grid's range.


def main_map(model: ClassifierModule, image: Tensor, label: int, block: int | None = None) -> Map:
    """The class token's attention where there is one, and else Grad-CAM for `label`.

    `image` is a batch of one. Blocks count from 1, or back from −1, which is the default. An
    anomaly detector's map is each patch's novelty, on a scale that leaves a good image blue.
    """
    if block is None and isinstance(backbone := model.backbone, PatchBackbone):
        with evaluating(model):
            grid = backbone.distances(backbone.with_patches(image)[1])[0].cpu().numpy()
        return Map("anomaly", grid, (0.75, max(1.75, float(grid.max()))))
    if block is None and _with_class_attention(model) is None:
        return Map("activation", _activation(model, image, label))
    return Map("attention", _attention(model, image, block, None))


def relation_map(
    model: ClassifierModule, image: Tensor, point: tuple[float, float], block: int | None = None
) -> Map:
    """What the token at `point` attends to. The point is in fractions of the width and height."""
    return Map("relation", _attention(model, image, block, point))


def _layout(model: ClassifierModule) -> TransformerLayout | None:
    with suppress(AfieldError):
        return find_layout(model.backbone.network)
    return None


def _with_class_attention(model: ClassifierModule) -> TransformerLayout | None:
    layout = _layout(model)
    usable = layout and layout.probes and isinstance(layout.probes[0], ClassTokenProbe)
    return layout if usable else None


def _attention(
    model: ClassifierModule, image: Tensor, block: int | None, point: tuple[float, float] | None
) -> np.ndarray:
    name = model.backbone.spec.name
    if (layout := _with_class_attention(model)) is None:
        raise AfieldError(
            f"--block and --point need a ViT's or ConvTran's attention, which {name} lacks. "
            "Without them it gets a class activation map."
        )
    depth, block = len(layout.blocks), -1 if block is None else block
    if not 1 <= abs(block) <= depth:
        raise AfieldError(f"--block must be from 1 to {depth} for {name}, not {block}.")
    probe: Any = layout.probes[block - (block > 0)]
    with ExitStack() as hooks, evaluating(model):
        for hook in probe.attach():
            hooks.enter_context(hook)
        probe.armed = True
        model(image)

    prefix = layout.prefix_tokens
    (rows, columns), token = grid_of(probe.tokens - prefix, model.backbone.spec.image_size), 0
    if point is not None:
        column, row = (min(int(x * n), n - 1) for x, n in zip(point, (columns, rows), strict=True))
        token = prefix + row * columns + column
    mask = getattr(layout.owner, "attention_mask", None)
    paid = probe.attention_of(token, None if mask is None else mask[token])
    return paid[0, prefix:].reshape(rows, columns).cpu().numpy()


def _activation(model: ClassifierModule, image: Tensor, label: int) -> np.ndarray:
    """Grad-CAM (Selvaraju et al., 2017) for how far `label`'s logit stands above the others."""
    for layer, as_channels_first in _spatial_layers(model):
        seen: list[Tensor] = []

        def keep(module: nn.Module, inputs: Any, output: Any, seen: list[Tensor] = seen) -> Any:
            if not isinstance(output, Tensor) or output.ndim < 3:
                return None
            seen.append(output.detach().requires_grad_())
            return seen[-1].clone()  # What follows may work in place.

        with layer.register_forward_hook(keep), evaluating(model), torch.enable_grad():
            logits = model(image)[0]
            margin = logits[label] - logits.mean()
        if not seen or (maps := as_channels_first(seen[-1].detach())) is None:
            continue
        (gradient,) = torch.autograd.grad(margin, seen[-1], allow_unused=True)
        if gradient is not None:
            weights = as_channels_first(gradient).mean(dim=(2, 3), keepdim=True)
            return (weights * maps).sum(dim=1)[0].cpu().numpy()
    raise AfieldError(f"{model.backbone.spec.name} has no feature map to draw a map from.")


def _spatial_layers(model: ClassifierModule) -> list[tuple[nn.Module, Any]]:
    """Layers to try, each with what turns its output into batch × channels × rows × columns."""
    backbone, layout = model.backbone, _layout(model)
    channels_last = getattr(backbone.network, "output_fmt", "NCHW") == "NHWC"

    def from_maps(maps: Tensor) -> Tensor | None:
        return maps if maps.ndim == 4 else None

    def from_last_maps(maps: Tensor) -> Tensor | None:
        return maps.permute(0, 3, 1, 2) if maps.ndim == 4 and channels_last else from_maps(maps)

    def from_tokens(tokens: Tensor) -> Tensor | None:
        patches = tokens[:, layout.prefix_tokens if layout else 0 :]
        return patches.mT.unflatten(-1, grid_of(patches.shape[1], backbone.spec.image_size))

    layers: list[tuple[nn.Module, Any]] = [(backbone.before_pooling, from_last_maps)]
    if layout and len(layout.blocks) > 1:  # The last block's patches may never reach the head.
        layers.append((layout.blocks[-2], from_tokens))
    convolutions = [each for each in backbone.modules() if isinstance(each, nn.Conv2d)]
    return layers + [(layer, from_maps) for layer in convolutions[-1:]]
