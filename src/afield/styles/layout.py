"""Finding the blocks of a transformer that afield did not build, and probing their attention.

Attention scores are computed from queries and keys, so that attention stays fused.
"""

from dataclasses import dataclass
from typing import Any

import torch
from timm.layers import Attention
from timm.models.swin_transformer import SwinTransformer, window_reverse
from timm.models.swin_transformer_v2 import SwinTransformerV2
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from afield.errors import AfieldError, listing

# Tokens in front of the patches, registers aside, by the model_type of a transformers config.
_PREFIX_TOKENS = {
    "vit": 1,
    "deit": 2,
    "dinov2": 1,
    "dinov2_with_registers": 1,
    "clip_vision_model": 1,
    "dinov3_vit": 1,
    "siglip_vision_model": 0,
}
_NO_CLASS_TOKEN = "it has no class token"
_NOT_PLAIN = "its attention is not the plain kind (it has rotary or relative positions, say)"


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


@dataclass(frozen=True)
class TransformerLayout:
    """A transformer's blocks in order, each with a probe unless `unsupported_reason` is set."""

    owner: nn.Module
    blocks: list[nn.Module]
    prefix_tokens: int
    probes: list[Probe]
    unsupported_reason: str | None = None


def find_layout(model: nn.Module) -> TransformerLayout:
    """Describe the one vision transformer that `model` is or contains."""
    if not isinstance(model, nn.Module):
        raise AfieldError(f"Token stylization needs a torch module, not {type(model).__name__}.")
    found = {
        name or "the model itself": layout
        for name, module in model.named_modules()
        if (layout := _timm_vit(module) or _timm_swin(module) or _transformers_vit(module))
    }
    if not found:
        raise AfieldError(
            f"{type(model).__name__} has no transformer blocks that token stylization knows. It "
            "serves timm's ViTs and Swin, afield's T2T-ViT and ConvTran, and the ViT, DeiT, "
            "DINOv2, DINOv3, CLIP and SigLIP models of transformers."
        )
    if len(found) > 1:
        raise AfieldError(
            f"{type(model).__name__} holds several vision transformers ({listing(found)}). "
            "Pass the one that is to be stylized."
        )
    return next(iter(found.values()))


def _timm_vit(module: Any) -> TransformerLayout | None:
    container = module._modules.get("blocks")
    if not isinstance(container, nn.Sequential | nn.ModuleList) or len(container) == 0:
        return None
    if not isinstance(prefix := vars(module).get("num_prefix_tokens"), int):
        return None
    blocks = list(container)
    attentions: list[Any] = [getattr(block, "attn", None) for block in blocks]
    if getattr(module, "cls_token", None) is None:
        return TransformerLayout(module, blocks, prefix, [], _NO_CLASS_TOKEN)
    if any(getattr(type(each), "forward", None) is not Attention.forward for each in attentions):
        return TransformerLayout(module, blocks, prefix, [], _NOT_PLAIN)
    probes: list[Probe] = [ClassTokenProbe(a.q_norm, a.k_norm, a.num_heads) for a in attentions]
    return TransformerLayout(module, blocks, prefix, probes)


def _timm_swin(module: Any) -> TransformerLayout | None:
    if not isinstance(module, SwinTransformer | SwinTransformerV2):
        return None
    stages: Any = module.layers
    blocks = [block for stage in stages for block in stage.blocks]
    if isinstance(module, SwinTransformerV2):
        return TransformerLayout(
            module, blocks, 0, [], "Swin V2 does not expose its queries and keys"
        )
    return TransformerLayout(module, blocks, 0, [SwinProbe(block) for block in blocks])


def _transformers_vit(module: Any) -> TransformerLayout | None:
    config: Any = vars(module).get("config")
    model_type = getattr(config, "model_type", None)
    if model_type not in _PREFIX_TOKENS or "embeddings" not in module._modules:
        return None
    blocks = list(next(each for each in module.modules() if isinstance(each, nn.ModuleList)))
    prefix = _PREFIX_TOKENS[model_type] + getattr(config, "num_register_tokens", 0)
    if not prefix or model_type == "dinov3_vit":
        reason = _NOT_PLAIN if prefix else _NO_CLASS_TOKEN
        return TransformerLayout(module, blocks, prefix, [], reason)
    probes: list[Probe] = [
        ClassTokenProbe(getattr(part, query), getattr(part, key), config.num_attention_heads)
        for block in blocks
        for part in block.modules()
        for query, key in (("q_proj", "k_proj"), ("query", "key"))
        if hasattr(part, query) and hasattr(part, key)
    ]
    if len(probes) != len(blocks):
        return TransformerLayout(
            module, blocks, prefix, [], "its query and key projections were not found"
        )
    return TransformerLayout(module, blocks, prefix, probes)
