"""A fine-tuned backbone as a folder that plain timm loads."""

from typing import Any

import safetensors.torch
import timm
import torch

from afield.config.sizes import height_width
from afield.errors import AfieldError, first_line
from afield.files import write_json
from afield.inference.backends.torch import Classifier
from afield.models.families import layer_arguments, timm_size
from afield.models.spec import BackboneSpec
from afield.storage.outputs import OutputFolder

FILE_NAMES = ("config.json", "model.safetensors")
_TOLERANCE = 1e-3


def export_timm(model: Classifier, output: OutputFolder) -> float:
    """Write the backbone for timm.create_model("local-dir:FOLDER", pretrained=True).

    Returns how far timm's features differ from the backbone's, relative to their size.
    """
    backbone = model.module.backbone
    spec, weights = backbone.spec, backbone.network.state_dict()
    name, arguments = timm_architecture(spec)
    images = torch.randn(2, 3, *height_width(spec.image_size), generator=torch.Generator())
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            network = timm.create_model(name, num_classes=0, **arguments).eval()
            network.load_state_dict(weights)
            expected = backbone.network.forward_features(images)
            gap = network.forward_features(images) - expected  # type: ignore[operator]
    except RuntimeError as error:
        raise AfieldError(
            f"This model's backbone is no longer a plain {name}, which timm could load "
            f"({first_line(error)}). ARM, for one, widens its input."
        ) from error
    if not (difference := float(gap.norm() / expected.norm())) <= _TOLERANCE:
        raise AfieldError(
            f"timm's {name} computes other features from these weights (by {difference:.2g}), "
            "so nothing was written. Export to ONNX instead."
        )
    defaults = {key: network.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}  # type: ignore[union-attr,operator]
    preprocessing = {
        "input_size": [3, *height_width(spec.image_size)],
        "fixed_input_size": "img_size" in arguments,
        "mean": spec.mean,
        "std": spec.std,
        "interpolation": "bilinear",
        "crop_pct": 1.0,
        "crop_mode": "squash",
        "num_classes": 0,
    }
    config = {"architecture": name, "num_classes": 0, "model_args": arguments}
    config |= {"pretrained_cfg": defaults | preprocessing, "afield_model_id": model.model_id}
    content = safetensors.torch.save({k: t.contiguous() for k, t in weights.items()})
    with output.writing() as folder:
        write_json(folder / FILE_NAMES[0], config)
        (folder / FILE_NAMES[1]).write_bytes(content)
    return difference


def timm_architecture(spec: BackboneSpec) -> tuple[str, dict[str, Any]]:
    """A name in timm's registry, and the arguments that turn it into this network."""
    family, given = spec.architecture.family, spec.architecture.arguments
    if family == "timm":
        config = timm.get_pretrained_cfg(given["name"], allow_unregistered=True)
        resized = config and config.fixed_input_size and config.input_size[-1] != spec.image_size
        stated = given.get("model_args", {})
        size = {"img_size": timm_size(spec.image_size)} if resized or "img_size" in stated else {}
        return given["name"].partition(".")[0], layer_arguments(stated) | size
    if family != "vit":
        raise AfieldError(
            f"timm has no architecture for {spec.name}. Export it to ONNX, or build it with "
            f"afield.create_model(NAME, 0, weights=RUN, image_size={spec.image_size!r})."
        )
    bases = {
        "distilled": "deit_base_distilled_patch16_224",
        "pre_norm": "vit_base_patch16_clip_224",
        "gated_mlp": "vit_giant_patch14_dinov2",
    }
    base = next((name for trait, name in bases.items() if given.get(trait)), "vit_base_patch16_224")
    return base, {
        "img_size": timm_size(spec.image_size),
        "patch_size": given["patch_size"],
        "embed_dim": given["width"],
        "depth": given["depth"],
        "num_heads": given["heads"],
        "mlp_ratio": (given["mlp_width"] + 0.5) / given["width"],
        "qkv_bias": given.get("qkv_bias", True),
        "init_values": given.get("layer_scale"),
        "reg_tokens": given.get("registers", 0),
        "no_embed_class": given.get("registers", 0) > 0,
        "act_layer": given.get("activation", "gelu"),
    }
