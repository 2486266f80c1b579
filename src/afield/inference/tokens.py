"""A trained transformer's tokens, plain or stylized by a chosen partner, for looking at."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from afield.errors import AfieldError
from afield.methods.contract import Method
from afield.styles.anatomy import find_anatomy
from afield.styles.choice import eligible_blocks, random_tokens, split_by_score
from afield.styles.statistics import Pairing, mix_styles
from afield.training.scoring import evaluating


@dataclass(frozen=True)
class Variant:
    """The blocks that are stylized, from 0, and their tokens: all, or half, random or high."""

    blocks: tuple[int, ...] = ()
    select: str = "all"


class _FarEnough(Exception):
    """Ends a forward pass whose later blocks are not needed."""


class TokenReader:
    """Reads the patch tokens after the last block that training may stylize."""

    def __init__(self, model: Method) -> None:
        try:
            self.anatomy = find_anatomy(model.backbone.network)
        except AfieldError as error:
            raise AfieldError(
                f"{model.backbone.spec.name} has no tokens to restyle: that needs a ViT, T2T-ViT, "
                "Swin or ConvTran. `afield explain` works on any backbone."
            ) from error
        self.model = model
        self.depth = eligible_blocks(len(self.anatomy.blocks))
        self.selections = ("all", "random") + (() if self.anatomy.obstacle else ("high",))

    def plain(self, images: Tensor) -> Tensor:
        """batch × places × channels."""
        kept = []

        def keep(block: nn.Module, inputs: Any, output: Any) -> None:
            kept.append(_tensor(output).flatten(1, -2)[:, self.anatomy.prefix_tokens :])
            raise _FarEnough

        last = self.anatomy.blocks[self.depth - 1]
        with last.register_forward_hook(keep), evaluating(self.model), suppress(_FarEnough):
            self.model(images)
        return kept[0]

    def stylized(
        self, image: Tensor, partner: Tensor, variants: Sequence[Variant], rng: np.random.Generator
    ) -> tuple[Tensor, list[list[np.ndarray]]]:
        """Each variant's tokens, wholly in the partner's style, and grids of those chosen."""
        marks: list[list[np.ndarray]] = [[] for _ in variants]
        with ExitStack() as hooks:
            for index, block in enumerate(self.anatomy.blocks[: self.depth]):
                if "high" in self.selections:
                    for hook in self.anatomy.probes[index].attach():
                        hooks.enter_context(hook)
                    self.anatomy.probes[index].armed = True
                stylize = partial(self._stylize, index, variants, rng, marks)
                hooks.enter_context(block.register_forward_hook(stylize))
            tokens = self.plain(torch.cat([image.expand(len(variants), -1, -1, -1), partner]))
        return tokens[:-1], marks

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
        states, prefix = _tensor(output), self.anatomy.prefix_tokens
        tokens = states.flatten(1, -2)
        chosen = {"random": random_tokens(rng, tokens, 0.5)}
        if "high" in self.selections:
            scores = self.anatomy.probes[index].take_scores(states)
            chosen["high"] = split_by_score(scores, prefix, 0.5)[0]
        mask = tokens.new_zeros(tokens.shape[:2], dtype=torch.bool)
        side = math.isqrt(tokens.shape[1] - prefix)
        for row, variant in enumerate(variants):
            if index in variant.blocks:
                mask[row, chosen[variant.select][row] if variant.select != "all" else ...] = True
                marks[row].append(mask[row, prefix:].view(side, side).cpu().numpy())
        last = torch.full((len(tokens),), len(tokens) - 1, device=tokens.device)
        mixed = mix_styles(tokens, Pairing(last, tokens.new_zeros(len(tokens))))
        states = torch.where(mask.unsqueeze(-1), mixed, tokens).reshape(states.shape)
        return (states, *output[1:]) if isinstance(output, tuple) else states


def _tensor(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
