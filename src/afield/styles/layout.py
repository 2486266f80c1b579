"""Finding the transformer blocks of a model that afield did not build."""

from dataclasses import dataclass
from typing import Any

from timm.layers import Attention
from timm.models.swin_transformer import SwinTransformer
from timm.models.swin_transformer_v2 import SwinTransformerV2
from torch import nn

from afield.errors import AfieldError, listing
from afield.styles.probes import ClassTokenProbe, Probe, SwinProbe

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
