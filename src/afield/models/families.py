"""Building a network, with random weights, from its description. Nothing here downloads."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
from timm.layers import Mlp, SwiGLUPacked
from timm.models import Beit, Cait, Eva, SwinTransformer, SwinTransformerV2, Xcit
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from afield.config.sizes import ImageSize, height_width, is_square
from afield.errors import AfieldError, first_line
from afield.models.architectures.alexnet import AlexNet
from afield.models.architectures.convtran import ConvTran
from afield.models.architectures.from_transformers import TransformersNetwork
from afield.models.architectures.ibn import resnet_ibn_b
from afield.models.architectures.t2t import T2TViT
from afield.models.settings import ConvTranSettings
from afield.models.spec import Architecture
from afield.runtime.memory import is_out_of_memory

_NOT_OF_LAYERS = ("num_classes", "img_size", "features_only", "pruned")
# Others of a fixed size, such as MLP-Mixer, would load a square's weights into the wrong places.
_OF_ANY_SHAPE = VisionTransformer, Beit, Cait, Eva, SwinTransformer, SwinTransformerV2, Xcit


def build_network(
    architecture: Architecture, image_size: ImageSize, num_classes: int = 0
) -> nn.Module:
    """A network with timm's `forward_features` and `forward_head`; headless for 0 classes."""
    try:
        return BUILDERS[architecture.family](image_size, num_classes, **architecture.arguments)
    except AfieldError:
        raise
    except Exception as error:  # A library's checks of a description raise all kinds.
        if is_out_of_memory(error):
            raise
        raise AfieldError(
            f"A {architecture.family} network cannot be built from {architecture.arguments!s:.300} "
            f"({first_line(error)}). Check the model's description, such as its config.json."
        ) from error


def timm_network(
    image_size: ImageSize,
    num_classes: int,
    name: str,
    model_args: dict[str, Any] | None = None,
    pretrained: bool = False,
) -> Any:
    """A model from timm's registry. Only those with a fixed input size are told the size."""
    if not timm.is_model(name):
        raise AfieldError(f"The installed timm ({timm.__version__}) has no model '{name}'.")
    config, given = timm.get_pretrained_cfg(name, allow_unregistered=True), model_args or {}
    layers = layer_arguments(given)
    create = partial(timm.create_model, name, pretrained, num_classes=num_classes, **layers)
    if config is not None and not config.fixed_input_size and "img_size" not in given:
        return create()
    try:
        network = create(img_size=timm_size(image_size))
    except (AssertionError, TypeError) as error:
        if config is None or config.input_size[-1] == image_size:
            return create()
        raise AfieldError(
            f"{name} cannot be built for {image_size} pixels: {first_line(error)}. "
            "Leave out --image-size."
        ) from error
    if not is_square(image_size) and not isinstance(network, _OF_ANY_SHAPE):
        raise AfieldError(
            f"{name} takes only square images, not {image_size}. Give --image-size one number, "
            "or use a ViT, a Swin or a CNN."
        )
    return network


def timm_size(size: ImageSize) -> Any:
    return size if is_square(size) else height_width(size)


def layer_arguments(model_args: dict[str, Any]) -> dict[str, Any]:
    """A file may shape the layers. It may not name other files, as the factory's arguments do."""
    reserved = {*inspect.signature(timm.create_model).parameters, *_NOT_OF_LAYERS}
    return {key: value for key, value in model_args.items() if key not in reserved}


def _vit(
    image_size: ImageSize,
    num_classes: int,
    *,
    width: int,
    depth: int,
    heads: int,
    mlp_width: int,
    patch_size: int,
    activation: str = "gelu",
    norm_epsilon: float = 1e-6,
    qkv_bias: bool = True,
    layer_scale: float | None = None,
    registers: int = 0,
    distilled: bool = False,
    pre_norm: bool = False,
    gated_mlp: bool = False,
) -> nn.Module:
    network: Any = (VisionTransformerDistilled if distilled else VisionTransformer)(
        img_size=timm_size(image_size),
        num_classes=num_classes,
        patch_size=patch_size,
        embed_dim=width,
        depth=depth,
        num_heads=heads,
        mlp_ratio=(mlp_width + 0.5) / width,  # timm rounds width × ratio down.
        qkv_bias=qkv_bias,
        init_values=layer_scale,
        reg_tokens=registers,
        no_embed_class=registers > 0,
        pre_norm=pre_norm,
        act_layer=activation,
        norm_layer=partial(nn.LayerNorm, eps=norm_epsilon),
        mlp_layer=SwiGLUPacked if gated_mlp else Mlp,  # type: ignore[arg-type]
    )
    network.pretrained_cfg = {"classifier": ("head", "head_dist")}
    return network


def _convtran(
    image_size: ImageSize, num_classes: int, trunk: dict[str, Any], encoder: dict[str, Any]
) -> nn.Module:
    network = build_network(Architecture(**trunk), image_size)
    return ConvTran(network, ConvTranSettings(**encoder), image_size, num_classes)


# Each takes the image size, the number of classes, and its architecture's arguments by name.
BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "timm": lambda size, classes, name, model_args=None: timm_network(
        size, classes, name, model_args
    ),
    "transformers": lambda size, classes, **tower: TransformersNetwork(classes, **tower),
    "vit": _vit,
    "t2t": lambda size, classes, performer: T2TViT(performer, size, classes),
    "ibn": lambda size, classes, depth: resnet_ibn_b(depth, classes),
    "alexnet": lambda size, classes, trunk_only=False: AlexNet(classes, trunk_only),
    "convtran": _convtran,
}
