"""A backbone's inner activations, for a CNN and a transformer alike."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from afield.errors import AfieldError
from afield.models.backbone import Backbone
from afield.models.dry_run import dry_run
from afield.styles.layout import TransformerLayout, find_layout


def stages_of(backbone: Backbone) -> list[nn.Module]:
    """A CNN's stem and stages; or a transformer's patch embedding and each quarter's last block.

    ConvTran counts as its CNN.
    """
    if stages := backbone.convolution_stages():
        cnn = getattr(backbone.network, "trunk", backbone.network)
        listed = [cnn.get_submodule(each["module"]) for each in getattr(cnn, "feature_info", ())]
        return listed or [*stages, *filter(None, [getattr(cnn, "layer4", None)])]
    if (layout := _layout(backbone)) is None:
        raise AfieldError(
            f"The method reads the backbone's inner activations, and {backbone.spec.name} has no "
            "stages or blocks that afield knows. Use a CNN or a ViT from timm."
        )
    blocks, embedding = layout.blocks, getattr(layout.owner, "patch_embed", None)
    quarters = [blocks[math.ceil(len(blocks) * part / 4) - 1] for part in (1, 2, 3, 4)]
    return list(dict.fromkeys(quarters if embedding is None else [embedding, *quarters]))


def blocks_of(backbone: Backbone) -> list[nn.Module]:
    """A transformer's blocks; or a CNN's, which are its stages where these have no parts."""
    if layout := _layout(backbone):
        return layout.blocks
    stages = stages_of(backbone)
    return [block for each in stages if isinstance(each, nn.Sequential) for block in each] or stages


def prefix_tokens(backbone: Backbone, module: nn.Module) -> int:
    """How many positions of the module's output come before the image's: class and registers."""
    layout = _layout(backbone)
    return layout.prefix_tokens if layout and module in layout.blocks else 0


def record(
    backbone: Backbone, modules: Sequence[nn.Module], images: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The feature, and each module's output in float32 with its channels last."""
    outputs: list[Tensor] = []
    with _recording(backbone, modules, outputs, stop=False):
        return backbone(images), outputs


def record_only(backbone: Backbone, modules: Sequence[nn.Module], images: Tensor) -> list[Tensor]:
    """Those outputs alone. The layers after the last module do not run."""
    outputs: list[Tensor] = []
    with _recording(backbone, modules, outputs, stop=True), suppress(_Enough):
        backbone(images)
    return outputs


def shapes_of(backbone: Backbone, modules: Sequence[nn.Module]) -> list[tuple[int, ...]]:
    """The shape of each module's output for one image."""
    outputs: list[Tensor] = []
    with _recording(backbone, modules, outputs, stop=False):
        dry_run(backbone, backbone, backbone.spec.image_size)
    return [tuple(each.shape[1:]) for each in outputs]


class _Enough(Exception):
    pass


def _recording(
    backbone: Backbone, modules: Sequence[nn.Module], outputs: list[Tensor], stop: bool
) -> ExitStack:
    convolutional = bool(backbone.convolution_stages())

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        output = (output[0] if isinstance(output, tuple) else output).float()
        outputs.append(output.movedim(1, -1) if convolutional and output.ndim == 4 else output)
        if stop and len(outputs) == len(modules):
            raise _Enough

    hooks = ExitStack()
    for module in modules:
        hooks.enter_context(module.register_forward_hook(keep))
    return hooks


def _layout(backbone: Backbone) -> TransformerLayout | None:
    try:
        return find_layout(backbone.network)
    except AfieldError:
        return None
