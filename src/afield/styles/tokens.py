"""Attaching token stylization to a vision transformer, by hooks."""

import logging
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from afield.config.options import build_section
from afield.errors import AfieldError, unknown_name
from afield.styles.choice import (
    BlockLottery,
    eligible_blocks,
    random_tokens,
    split_by_score,
    take_ticket,
)
from afield.styles.layout import Probe, TransformerLayout, find_layout
from afield.styles.settings import SELECT_OF_STYLE, Select, StyleSettings
from afield.styles.statistics import Pairing, mix_styles, stylize_regions, stylize_tokens

log = logging.getLogger(__name__)

_HANDLE_ATTRIBUTE = "_afield_stylization"
_BY_ATTENTION = ("high", "low", "regions")


def stylize(
    model: nn.Module,
    layers: int = 3,
    rate: float = 0.5,
    select: Select = "high",
    *,
    beta: float = 0.1,
    fixed: bool = False,
) -> "Stylization":
    """Stylize a timm or transformers ViT's tokens whenever it runs in training mode.

    Args:
        model: The transformer, or a module that contains one. Its state dict does not change.
        layers: How many blocks are stylized in each pass (the paper's n).
        rate: The fraction of tokens replaced (the paper's d); for "regions", the foreground's.
        select: "random" (TFS), "high" (ATFS), "low", "all" or "regions".
        beta: Mixing weights are drawn from Beta(beta, beta).
        fixed: Take the first `layers` blocks instead of drawing them.

    Returns:
        A handle whose `remove()` undoes this.
    """
    select = SELECT_OF_STYLE.get(select, select)
    if select not in get_args(Select):
        raise unknown_name("value of select", select, get_args(Select))
    values = {"layers": layers, "rate": rate, "beta": beta, "fixed": fixed}
    settings = build_section(StyleSettings, "style", values)
    layout = find_layout(model)
    if _HANDLE_ATTRIBUTE in vars(layout.owner):
        raise AfieldError(
            "This model is stylized already. Call remove() on its handle first; "
            "afield.stylization_of(model) finds the handle."
        )
    if select in _BY_ATTENTION and layout.unsupported_reason:
        raise AfieldError(
            f"The tokens of {type(layout.owner).__name__} cannot be ranked by attention: "
            f"{layout.unsupported_reason}. Choose them at random (tfs) or take all of them."
        )
    return Stylization(layout, select, settings)


def stylization_of(model: nn.Module) -> "Stylization | None":
    """The handle of a stylized model. A deep copy of the model has a handle of its own."""
    return vars(find_layout(model).owner).get(_HANDLE_ATTRIBUTE)


class Stylization:
    """The handle that `stylize` returns. It is also a context manager."""

    def __init__(self, anatomy: TransformerLayout, select: Select, settings: StyleSettings) -> None:
        layout = anatomy  # The argument's name is public.
        eligible = eligible_blocks(len(layout.blocks))
        self.layers = min(settings.layers, eligible)
        if self.layers < settings.layers:
            log.warning(
                f"Stylizing {self.layers} block(s), not {settings.layers}: only the first "
                f"{eligible} of this model's {len(layout.blocks)} are eligible."
            )
        candidates = self.layers if settings.fixed else eligible
        lottery = BlockLottery(self.layers, candidates)
        self._owner = layout.owner
        self._hooks: list[RemovableHandle] = []
        for index in range(candidates if self.layers and settings.rate else 0):
            probe = layout.probes[index] if select in _BY_ATTENTION else None
            site = _Site(index, lottery, probe, layout.prefix_tokens, select, settings)
            self._hooks += site.attach(layout.blocks[index])
        setattr(self._owner, _HANDLE_ATTRIBUTE, self)

    def remove(self) -> None:
        """Leave the model as it was before. Calling this twice is harmless."""
        while self._hooks:
            self._hooks.pop().remove()
        if vars(self._owner).get(_HANDLE_ATTRIBUTE) is self:
            delattr(self._owner, _HANDLE_ATTRIBUTE)

    def __enter__(self) -> "Stylization":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class _Site:
    """The hooks around one block."""

    def __init__(
        self,
        index: int,
        lottery: BlockLottery,
        probe: Probe | None,
        prefix_tokens: int,
        select: Select,
        settings: StyleSettings,
    ) -> None:
        self.index, self.lottery, self.probe = index, lottery, probe
        self.prefix_tokens, self.select, self.settings = prefix_tokens, select, settings
        self.ticket: int | None = None

    def attach(self, block: nn.Module) -> list[RemovableHandle]:
        return [
            block.register_forward_pre_hook(self._before),
            block.register_forward_hook(self._after, prepend=True),
            *(self.probe.attach() if self.probe else []),
        ]

    def _before(self, block: nn.Module, inputs: Any) -> None:
        self.ticket = self._draw(block) if block.training else None
        if self.probe:
            self.probe.armed = self.ticket is not None

    @torch.compiler.disable
    def _draw(self, block: nn.Module) -> int | None:
        if getattr(block, "_is_replica", False):
            raise AfieldError(
                "Stylization cannot run under nn.DataParallel, whose threads would share its "
                "state. Use DistributedDataParallel."
            )
        ticket = take_ticket()
        return ticket if self.lottery.is_chosen(self.index, ticket) else None

    def _after(self, block: nn.Module, inputs: Any, output: Any) -> Any:
        if self.ticket is None:
            return None
        if isinstance(output, tuple):
            return (self._stylize(output[0]), *output[1:])
        return self._stylize(output)

    @torch.compiler.disable
    def _stylize(self, output: Tensor) -> Tensor:
        rng = np.random.default_rng(self.ticket)
        tokens = output.flatten(1, -2)
        pairing = Pairing.draw(rng, len(tokens), self.settings.beta, tokens.device)
        rate = self.settings.rate
        if self.probe is not None:
            scores = self.probe.take_scores(output)
            scores = -scores if self.select == "low" else scores
            regions = split_by_score(scores, self.prefix_tokens, rate)
            if self.select == "regions":
                tokens = stylize_regions(tokens, pairing, regions)
            else:
                tokens = stylize_tokens(tokens, pairing, regions[0])
        elif self.select == "random":
            tokens = stylize_tokens(tokens, pairing, random_tokens(rng, tokens, rate))
        else:
            tokens = mix_styles(tokens, pairing)
        return tokens.reshape(output.shape)
