"""Extracting a trained transformer's tokens, plain or stylized, for visualization."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from afield.config.sizes import (
    ImageSize,
    area,
    grid_of,
    height_width,
    scaled,
    size_of,
    width_height,
)
from afield.errors import AfieldError
from afield.inference.extract import evaluating
from afield.models.classifier import ClassifierModule
from afield.models.create import rebuild_backbone
from afield.models.loading import load_weights
from afield.styles.choice import eligible_blocks, random_tokens, split_by_score
from afield.styles.layout import find_layout
from afield.styles.statistics import Pairing, mix_styles

_GRID, _LARGEST_INPUT = 20, 640


@dataclass(frozen=True)
class Variant:
    """The blocks that are stylized, from 0, and their tokens: all, or half, random or high."""

    blocks: tuple[int, ...]
    select: str = "all"


class _FarEnough(Exception):
    """Ends a forward pass whose later blocks are not needed."""


class TokenReader:
    """Reads the patch tokens after each block that training may stylize.

    A late token holds little more than its patch's mean colour, so shapes need a fine grid. Where
    it can, the reader runs the backbone on an enlarged input, whose size `spec` gives.
    """

    def __init__(self, model: ClassifierModule) -> None:
        self._use(model)
        blank = torch.zeros(
            1, 3, *height_width(self.spec.image_size), device=next(model.parameters()).device
        )
        own, count = self.spec.image_size, self.plain(blank)[-1].shape[1]
        grid, scale = grid_of(count, own), _GRID / math.sqrt(count)
        sides = zip(width_height(own), grid[::-1], strict=True)
        size = size_of(*(side * round(scale * patches) // patches for side, patches in sides))
        if area(size) > _LARGEST_INPUT**2:
            size = scaled(own, _LARGEST_INPUT / math.sqrt(area(own)) - 1e-9)
        if area(size) > area(own):
            with suppress(AfieldError):  # A user's own module, or ARM's wider input.
                self._use(_enlarged(model, size))

    def _use(self, model: ClassifierModule) -> None:
        try:
            self.layout = find_layout(model.backbone.network)
        except AfieldError as error:
            raise AfieldError(
                f"{model.backbone.spec.name} has no tokens to restyle: that needs a ViT, T2T-ViT, "
                "Swin or ConvTran. `afield explain` works on any backbone."
            ) from error
        self.model, self.spec = model, model.backbone.spec
        self.depth = eligible_blocks(len(self.layout.blocks))
        self.selections = ("all", "random") + (() if self.layout.unsupported_reason else ("high",))

    def plain(self, images: Tensor) -> list[Tensor]:
        """For each block, batch × places × channels."""
        kept = []

        def keep(block: nn.Module, inputs: Any, output: Any) -> None:
            kept.append(_tensor(output).flatten(1, -2)[:, self.layout.prefix_tokens :])
            if len(kept) == self.depth:
                raise _FarEnough

        with ExitStack() as hooks, evaluating(self.model), suppress(_FarEnough):
            for block in self.layout.blocks[: self.depth]:
                hooks.enter_context(block.register_forward_hook(keep))
            self.model(images)
        return kept

    def stylized(
        self, image: Tensor, partner: Tensor, variants: Sequence[Variant], rng: np.random.Generator
    ) -> tuple[list[Tensor], list[list[np.ndarray]]]:
        """Each variant's tokens after its last block, and grids of those that were stylized.

        These take the partner's style wholly: α = 0.
        """
        marks: list[list[np.ndarray]] = [[] for _ in variants]
        with ExitStack() as hooks:
            for index, block in enumerate(self.layout.blocks[: self.depth]):
                if "high" in self.selections:
                    for hook in self.layout.probes[index].attach():
                        hooks.enter_context(hook)
                    self.layout.probes[index].armed = True
                stylize = partial(self._stylize, index, variants, rng, marks)
                hooks.enter_context(block.register_forward_hook(stylize))
            tokens = self.plain(torch.cat([image.expand(len(variants), -1, -1, -1), partner]))
        return [tokens[each.blocks[-1]][row] for row, each in enumerate(variants)], marks

    def _stylize(
        self,
        index: int,
        variants: Sequence[Variant],
        rng: np.random.Generator,
        marks: list[list[np.ndarray]],
        block: nn.Module,
        inputs: Any,
        output: Any,
    ) -> Any:
        states, prefix = _tensor(output), self.layout.prefix_tokens
        tokens = states.flatten(1, -2)
        chosen = {"random": random_tokens(rng, tokens, 0.5)}
        if "high" in self.selections:
            scores = self.layout.probes[index].take_scores(states)
            chosen["high"] = split_by_score(scores, prefix, 0.5)[0]
        mask = tokens.new_zeros(tokens.shape[:2], dtype=torch.bool)
        grid = grid_of(tokens.shape[1] - prefix, self.spec.image_size)
        for row, variant in enumerate(variants):
            if index in variant.blocks:
                mask[row, chosen[variant.select][row] if variant.select != "all" else ...] = True
                marks[row].append(mask[row, prefix:].view(grid).cpu().numpy())
        last = torch.full((len(tokens),), len(tokens) - 1, device=tokens.device)
        mixed = mix_styles(tokens, Pairing(last, tokens.new_zeros(len(tokens))))
        states = torch.where(mask.unsqueeze(-1), mixed, tokens).reshape(states.shape)
        return (states, *output[1:]) if isinstance(output, tuple) else states


def _enlarged(model: ClassifierModule, size: ImageSize) -> ClassifierModule:
    with torch.random.fork_rng(devices=[]):
        backbone = rebuild_backbone(replace(model.backbone.spec, image_size=size))
        weights = {name: each.cpu() for name, each in model.backbone.network.state_dict().items()}
        load_weights(
            backbone.network, weights, "of this model", (model.backbone.spec.image_size, size)
        )
        return ClassifierModule(backbone, 1).to(next(model.parameters()).device)


def _tensor(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
