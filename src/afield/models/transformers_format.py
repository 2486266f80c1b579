"""Models saved by transformers. Plain ViTs become timm's, so they do not need that library."""

import re
from typing import Any

import torch
from timm.data import (
    IMAGENET_INCEPTION_MEAN,
    IMAGENET_INCEPTION_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)

from afield.errors import AfieldError
from afield.models.architectures.from_transformers import TOWERS, plain_config
from afield.models.repository import Repository
from afield.models.spec import Architecture
from afield.models.weight_files import Weights

MODEL_TYPES = ("vit", "deit", "dinov2", "dinov2_with_registers", "clip", "clip_vision_model")

_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_TOWER_PREFIX = re.compile(r"^(vit|deit|dinov2|dinov2_with_registers|vision_model)\.")
# Heads, poolers and the text tower are no part of a backbone.
_IGNORED = re.compile(
    r"^(\w*classifier|pooler|text_model|\w+_projection|logit_scale|decoder)\b"
    r"|\.(mask_token|position_ids)$"
)
_RENAMES = [
    (r"^(encoder\.)?layers?\.", "blocks."),
    (r"^embeddings\.(cls_token|class_embedding)", "cls_token"),
    (r"^embeddings\.distillation_token", "dist_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embedding(s|\.weight)", "pos_embed"),
    (r"^embeddings\.patch_embedding(s\.projection)?", "patch_embed.proj"),
    (r"^pre_layrnorm", "norm_pre"),
    (r"^(post_)?layernorm", "norm"),
    (r"\.(layernorm_before|layer_norm1)\.", ".norm1."),
    (r"\.(layernorm_after|layer_norm2)\.", ".norm2."),
    (r"\.(attention|self_attn)\.(attention\.)?([qkv])(uery|ey|alue|_proj)\.", r".attn.\3."),
    (r"\.(attention|self_attn)\.(output\.dense|out_proj|o_proj)\.", ".attn.proj."),
    (r"\.(intermediate\.dense|mlp\.weights_in)\.", ".mlp.fc1."),
    (r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
]
# Projections that timm keeps in one matrix, in this order.
_JOINED = {
    "attn.qkv": ("attn.q", "attn.k", "attn.v"),
    "mlp.fc1": ("mlp.gate_proj", "mlp.up_proj"),
}
# By the start of a model_type: what its makers use, where that is not ImageNet's.
_USUAL = {
    "clip": {"mean": OPENAI_CLIP_MEAN, "std": OPENAI_CLIP_STD},
    "aimv2": {"mean": OPENAI_CLIP_MEAN, "std": OPENAI_CLIP_STD},
    "siglip": {"mean": IMAGENET_INCEPTION_MEAN, "std": IMAGENET_INCEPTION_STD},
    "beit": {"mean": IMAGENET_INCEPTION_MEAN, "std": IMAGENET_INCEPTION_STD},
}


def architecture_from_config(config: dict[str, Any], location: str) -> Architecture:
    """The architecture that a config.json describes. Absent keys take transformers' defaults."""
    kind = config.get("model_type")
    if isinstance(kind, str) and kind in TOWERS:
        tower = plain_config(config.get("vision_config", config))
        return Architecture("transformers", {"model_type": kind, "config": tower})
    if kind not in MODEL_TYPES:
        raise AfieldError(
            f"{location} is a model of type '{kind}'. From the transformers format afield reads "
            f"{', '.join([*MODEL_TYPES, *TOWERS])}; for others, use the timm name or pass the "
            "module in Python."
        )
    clip, dino = kind.startswith("clip"), kind.startswith("dinov2")
    config = config.get("vision_config", config)
    width = config.get("hidden_size", 768)
    mlp_width = config.get("intermediate_size", 3072)
    if dino:
        mlp_width = int(width * config.get("mlp_ratio", 4))
    if gated := bool(config.get("use_swiglu_ffn")):
        mlp_width = 2 * ((int(mlp_width * 2 / 3) + 7) // 8 * 8)
    activation = "silu" if gated else config.get("hidden_act", "quick_gelu" if clip else "gelu")
    arguments = {
        "width": width,
        "depth": config.get("num_hidden_layers", 12),
        "heads": config.get("num_attention_heads", 12),
        "mlp_width": mlp_width,
        "patch_size": config.get("patch_size", 32 if clip else 14 if dino else 16),
        "activation": _ACTIVATIONS.get(activation, activation),
        "norm_epsilon": config.get("layer_norm_eps", 1e-5 if clip else 1e-6 if dino else 1e-12),
        "qkv_bias": config.get("qkv_bias", True),
        "layer_scale": config.get("layerscale_value", 1.0) if dino else None,
        "registers": config.get("num_register_tokens", 4) if kind.endswith("registers") else 0,
        "distilled": kind == "deit",
        "pre_norm": clip,
        "gated_mlp": gated,
    }
    return Architecture("vit", arguments)


def is_transformers_format(weights: Weights) -> bool:
    return any("embeddings.patch_embedding" in key for key in weights)


def to_timm_names(weights: Weights) -> Weights:
    """The same tensors as timm's VisionTransformer holds them."""
    renamed: Weights = {}
    for key, tensor in weights.items():
        key = _TOWER_PREFIX.sub("", key)
        if not _IGNORED.search(key):
            for pattern, replacement in _RENAMES:
                key = re.sub(pattern, replacement, key)
            renamed[key] = tensor
    for whole, parts in _JOINED.items():
        for first in [key for key in renamed if f".{parts[0]}." in key]:
            keys = [first.replace(f".{parts[0]}.", f".{part}.") for part in parts]
            if all(key in renamed for key in keys):
                joined = torch.cat([renamed.pop(key) for key in keys])
                renamed[first.replace(f".{parts[0]}.", f".{whole}.")] = joined
    if "cls_token" in renamed and "pos_embed" in renamed:
        width = renamed["cls_token"].shape[-1]
        class_token = renamed["cls_token"].view(1, 1, width)
        positions = renamed["pos_embed"].view(1, -1, width)
        if "reg_token" in renamed:
            # Registers have no position, so timm's table holds the patches' alone.
            class_token, positions = class_token + positions[:, :1], positions[:, 1:]
        renamed |= {"cls_token": class_token, "pos_embed": positions}
    return renamed


def read_processor(repository: Repository) -> dict[str, Any]:
    """The image processor's settings. transformers 5 nests them in the whole processor's file."""
    if processor := repository.read_json("preprocessor_config.json"):
        return processor
    nested = (repository.read_json("processor_config.json") or {}).get("image_processor")
    return nested if isinstance(nested, dict) else {}


def stated_input(config: dict[str, Any], processor: dict[str, Any], origin: str) -> dict[str, Any]:
    """The image size, and the mean and std if the processor has them."""
    size = processor.get("crop_size") or processor.get("size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    size = size or config.get("vision_config", config).get("image_size", 224)
    found = {"image_size": max(size) if isinstance(size, list | tuple) else size}
    if processor.get("do_normalize") is False:
        return found | {"mean": (0.0,) * 3, "std": (1.0,) * 3}
    for name in ("mean", "std"):
        if (value := processor.get(f"image_{name}")) is not None:
            found[name] = per_channel(value, name, origin)
    return found


def usual_normalization(model_type: str) -> dict[str, Any]:
    """A guess at the mean and std; empty where it is ImageNet's."""
    return next((each for kind, each in _USUAL.items() if model_type.startswith(kind)), {})


def per_channel(value: Any, name: str, origin: str) -> tuple[float, ...]:
    """Three numbers, from a file's one or three."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    numbers = all(isinstance(each, int | float) for each in values)
    if not numbers or len(values) not in (1, 3) or (name == "std" and min(values) <= 0):
        raise AfieldError(f"{origin} states a {name} of {value}, which suits no RGB image.")
    return values * (3 // len(values))
