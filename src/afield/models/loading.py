"""Strict loading of weights into a network, with an error that names mismatched tensors."""

import sys
from typing import Any

import torch
from torch import nn

from afield.config.sizes import ImageSize, grid_of, is_square
from afield.errors import AfieldError, listing
from afield.models.architectures.convtran import ConvTran
from afield.models.architectures.from_transformers import (
    TransformersNetwork,
    is_transformers_model,
    renamed_by_transformers,
)
from afield.models.transformers_format import is_transformers_format, to_timm_names
from afield.models.weight_files import Weights, under_prefix
from afield.runtime.memory import is_out_of_memory

# Where the backbone's tensors are in afield's own model file.
MODEL_FILE_PREFIX = "backbone.network."
_PATCH_KERNEL = "patch_embed.proj.weight"


def load_weights(
    network: nn.Module, weights: Weights, origin: str, sizes: tuple[ImageSize, ImageSize] = (1, 1)
) -> nn.Module:
    """Load `weights`, and return the module they filled: `network`, or its trunk or tower.

    The classifier is loaded if it fits, and position embeddings are resampled to the network's
    grid. `origin` names the weights in an error. `sizes` are the inputs of the weights and of
    the network, of which only the shapes matter.
    """
    antialias = True
    if own := under_prefix(weights, MODEL_FILE_PREFIX):
        weights = own
    elif isinstance(network, TransformersNetwork):
        network = network if network.state_dict().keys() & weights.keys() else network.model
    elif is_transformers_format(weights) and not hasattr(network, "config"):
        weights = to_timm_names(weights)
        antialias = "reg_token" in weights  # As transformers resamples each kind.
    if isinstance(network, ConvTran) and not under_prefix(weights, "trunk."):
        network = network.trunk

    weights = _with_resampled_positions(network, weights, antialias, sizes)
    fitting, faults = _compare(network, weights)
    if faults and (converted := _converted(network, weights)):
        converted_fitting, converted_faults = _compare(network, converted)
        if not converted_faults:
            fitting, faults = converted_fitting, []
    if faults:
        raise AfieldError(
            f"The weights {origin} do not fit this {type(network).__name__}: {'; '.join(faults)}. "
            "Name the --backbone that they were made for."
        )
    if broken := [key for key, tensor in fitting.items() if not tensor.isfinite().all()]:
        raise AfieldError(f"The weights {origin} hold NaN or infinity, in {listing(broken, 5)}.")
    network.load_state_dict(fitting, strict=False)
    return network


def _compare(network: nn.Module, weights: Weights) -> tuple[Weights, list[str]]:
    """The tensors that fit, and the mismatches that are errors."""
    shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    classifier = getattr(network, "pretrained_cfg", {}).get("classifier") or "head"
    if is_transformers_model(network):  # There, SigLIP's `head` is its pooling.
        classifier = "classifier"
    names = [classifier] if isinstance(classifier, str) else classifier
    head = tuple(f"{name}." for name in names)

    def matters(key: str) -> bool:
        return not key.startswith(head) and not key.endswith("num_batches_tracked")

    fitting = {key: tensor for key, tensor in weights.items() if shapes.get(key) == tensor.shape}
    kinds = {
        "missing": [key for key in shapes if key not in weights and matters(key)],
        "unexpected": [key for key in weights if key not in shapes and matters(key)],
        "of another shape": [
            f"{key} {list(tensor.shape)} for {list(shapes[key])}"
            for key, tensor in weights.items()
            if key in shapes and key not in fitting and matters(key)
        ],
    }
    return fitting, [
        f"{len(keys)} {kind} ({listing(keys, 5)})" for kind, keys in kinds.items() if keys
    ]


def _with_resampled_positions(
    network: Any, weights: Weights, antialias: bool, sizes: tuple[ImageSize, ImageSize]
) -> Weights:
    wanted, given = getattr(network, "pos_embed", None), weights.get("pos_embed")
    if not isinstance(wanted, nn.Parameter) or given is None or not wanted.ndim == given.ndim == 3:
        return weights
    unplaced = getattr(network, "no_embed_class", False)
    prefix = 0 if unplaced else getattr(network, "num_prefix_tokens", 0)
    if min(given.shape[1], wanted.shape[1]) <= prefix:
        return weights
    old, new = map(grid_of, (given.shape[1] - prefix, wanted.shape[1] - prefix), sizes)
    if old == new or any(
        is_square(s) and r != c for s, (r, c) in zip(sizes, (old, new), strict=True)
    ):
        return weights
    # timm's function does nothing on the way to a square of as many patches.
    maps = given[:, prefix:].float().unflatten(1, old).permute(0, 3, 1, 2)
    maps = nn.functional.interpolate(maps, new, mode="bicubic", antialias=antialias)
    table = torch.cat([given[:, :prefix], maps.flatten(2).mT.to(given.dtype)], dim=1)
    return weights | {"pos_embed": table}


def _converted(network: nn.Module, weights: Weights) -> Weights | None:
    """The weights as the network's library would read them, if it can."""
    convert = renamed_by_transformers if is_transformers_model(network) else _converted_by_timm
    try:
        return convert(network, weights)
    except Exception as error:  # Weights of another model; the caller reports how they differ.
        if is_out_of_memory(error):
            raise
        return None


def _converted_by_timm(network: nn.Module, weights: Weights) -> Weights | None:
    """timm knows the original authors' names, and how to resize Swin's position tables."""
    module = type(network).__module__
    convert = getattr(sys.modules.get(module), "checkpoint_filter_fn", None)
    if convert is None or not module.startswith("timm."):
        return None
    own, given = network.state_dict().get(_PATCH_KERNEL), weights.get(_PATCH_KERNEL)
    if own is not None and given is not None and own.shape != given.shape:
        return None  # timm would resize the patches, hiding that these are another model's weights.
    return convert(dict(weights), network)
