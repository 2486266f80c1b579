"""Models that transformers itself builds and runs. It is imported only when one is asked for."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from afield.errors import import_extra

# By model_type, the class of its image tower.
TOWERS = {
    "beit": "BeitModel",
    "convnext": "ConvNextModel",
    "convnextv2": "ConvNextV2Model",
    "dinov3_convnext": "DINOv3ConvNextModel",
    "dinov3_vit": "DINOv3ViTModel",
    "resnet": "ResNetModel",
    "siglip": "SiglipVisionModel",
    "siglip_vision_model": "SiglipVisionModel",
    "swin": "SwinModel",
    "swinv2": "Swinv2Model",
}


class TransformersNetwork(nn.Module):
    """An image tower from its config.json, with a linear head or none."""

    def __init__(self, num_classes: int, model_type: str, config: dict[str, Any]) -> None:
        super().__init__()
        transformers = import_extra("transformers", f"A {model_type} model", "transformers")
        tower = getattr(transformers, TOWERS[model_type])
        # Swin's windows are too small to gain from fused attention, which ONNX export fails on.
        attention = {"attn_implementation": "eager"} if model_type.startswith("swin") else {}
        self.model = tower(tower.config_class(**plain_config(config), **attention)).train()
        built = self.model.config
        width = getattr(built, "hidden_size", None) or built.hidden_sizes[-1]
        self.head = nn.Linear(width, num_classes) if num_classes else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(pooled_feature(self.model, images))


def plain_config(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that describe the layers. Others could name code to fetch, or a precision."""
    unwanted = (
        "_",
        "auto_map",
        "model_type",
        "id2label",
        "label2id",
        "return_dict",
        "quantization",
    )
    return {
        key: value
        for key, value in config.items()
        if not key.startswith(unwanted) and not key.endswith(("_implementation", "dtype"))
    }


def is_transformers_model(module: nn.Module) -> bool:
    """Whether `module` is a model of transformers, with no `forward` of a user's on top."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return owner.__module__.startswith("transformers.") and hasattr(module, "config")


def without_text_tower(module: Any) -> nn.Module:
    """The image half of a model such as CLIP; any other module as it is."""
    is_pair = hasattr(module, "text_model") and hasattr(module, "vision_model")
    return module.vision_model if is_pair and is_transformers_model(module) else module


def image_tower(model: Any) -> Any:
    """The part of a model that ends in its pooled feature, below any classifier or projection."""
    # Of a model with no head, such as DINOv3's, `base_model` may be the blocks alone.
    has_head = any(re.search("For[A-Z]", kind.__name__) for kind in type(model).__mro__)
    base = model.base_model if has_head else model
    return getattr(base, "vision_model", base)


def pooled_feature(model: nn.Module, images: Tensor) -> Any:
    """The feature that a transformers model's classifier would read; another module's output."""
    options = {}
    if is_transformers_model(model):
        model = image_tower(model)
        resized = any(x != getattr(model.config, "image_size", x) for x in images.shape[-2:])
        if resized and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            options["interpolate_pos_encoding"] = True
    output = model(images, **options)
    if not isinstance(output, Mapping):
        return output
    names = [name for name, _ in model.named_parameters()]
    # ViT's and DeiT's pooler is a tanh layer that no classifier uses, and that most weights lack.
    if not any(name.endswith("pooler.dense.weight") for name in names):
        for key in ("pooler_output", "image_embeds"):
            if output.get(key) is not None:
                return output[key].flatten(1)
    states = output.get("last_hidden_state", output.get("logits"))
    has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name in names)
    return states[:, 0] if has_class_token and states is not None and states.ndim == 3 else states


def renamed_by_transformers(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """A checkpoint's tensors under the model's names, without its heads; None if any is absent."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # It would list the whole text tower as unexpected.
    logging.disable_progress_bar()
    try:
        loaded, found = type(model).from_pretrained(
            None, config=model.config, state_dict=dict(weights), output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
    return None if found["missing_keys"] else loaded.state_dict()
