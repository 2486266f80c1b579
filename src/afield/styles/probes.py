"""Attention scores of tokens, computed from queries and keys so that attention stays fused."""

from typing import Any

import torch
from timm.models.swin_transformer import window_reverse
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


class Probe:
    """Keeps a block's queries and keys while armed. Hooks are methods so that deepcopy works."""

    def __init__(self) -> None:
        self.armed = False
        self.seen: dict[str, Any] = {}

    def attach(self) -> list[RemovableHandle]:
        raise NotImplementedError

    def take_scores(self, output: Tensor) -> Tensor:
        """A score for each token of the block's `output`: batch × tokens. Disarms the probe."""
        with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
            scores = self._scores(output)
        self.armed, self.seen = False, {}
        return scores

    def _scores(self, output: Tensor) -> Tensor:
        raise NotImplementedError


class ClassTokenProbe(Probe):
    """Scores each token by the attention that the class token pays it.

    The two modules put out queries and keys, either as batch × heads × tokens × width (timm) or
    as batch × tokens × channels (transformers).
    """

    def __init__(self, queries: nn.Module, keys: nn.Module, heads: int) -> None:
        super().__init__()
        self.query_source, self.key_source, self.heads = queries, keys, heads

    def attach(self) -> list[RemovableHandle]:
        return [
            self.query_source.register_forward_hook(self._keep_queries),
            self.key_source.register_forward_hook(self._keep_keys),
        ]

    def _keep_queries(self, module: nn.Module, inputs: Any, queries: Tensor) -> None:
        if self.armed:
            self.seen["queries"] = self._by_head(queries.detach())

    def _keep_keys(self, module: nn.Module, inputs: Any, keys: Tensor) -> None:
        if self.armed:
            self.seen["keys"] = self._by_head(keys.detach())

    def _by_head(self, tensor: Tensor) -> Tensor:
        if tensor.ndim == 4:
            return tensor
        return tensor.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    @property
    def tokens(self) -> int:
        """The number of tokens that the block has just seen."""
        return self.seen["keys"].shape[2]

    def attention_of(self, token: int, allowed: Tensor | None = None) -> Tensor:
        """One row of the attention matrix, averaged over the heads: batch × tokens."""
        query = self.seen["queries"][:, :, token : token + 1].float()
        logits = (query * query.shape[-1] ** -0.5) @ self.seen["keys"].float().mT
        if allowed is not None:
            logits = logits.masked_fill(~allowed, -torch.inf)
        return logits.softmax(dim=-1).mean(dim=(1, 2))

    def _scores(self, output: Tensor) -> Tensor:
        return self.attention_of(0)


class SwinProbe(Probe):
    """Scores each token by the attention it receives in its window, as Swin has no class token."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def attach(self) -> list[RemovableHandle]:
        attention = self.block.attn
        return [
            attention.register_forward_pre_hook(self._keep_mask, with_kwargs=True),
            attention.qkv.register_forward_hook(self._keep_projections),
        ]

    def _keep_mask(self, module: nn.Module, inputs: Any, keywords: dict[str, Any]) -> None:
        if self.armed:
            self.seen["mask"] = keywords.get("mask")

    def _keep_projections(self, module: nn.Module, inputs: Any, projections: Tensor) -> None:
        if self.armed:
            self.seen["projections"] = projections.detach()

    def _scores(self, output: Tensor) -> Tensor:
        attention, window = self.block.attn, self.block.window_size
        projections = self.seen["projections"].unflatten(-1, (3, attention.num_heads, -1))
        queries, keys = projections.permute(2, 0, 3, 1, 4)[:2].float()
        logits = queries @ keys.mT * attention.scale + attention._get_rel_pos_bias()
        if (mask := self.seen["mask"]) is not None:
            logits = (logits.unflatten(0, (-1, len(mask))) + mask.unsqueeze(1)).flatten(0, 1)
        received = logits.softmax(dim=-1).sum(dim=-2).mean(dim=1)

        height, width = output.shape[1:3]
        padded = height + -height % window[0], width + -width % window[1]
        grid = window_reverse(received.view(-1, *window, 1), window, *padded)[:, :height, :width]
        return grid.roll(tuple(self.block.shift_size), dims=(1, 2)).flatten(1)
