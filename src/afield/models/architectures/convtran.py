"""ConvTran (Kang and Nandakumar, "Discovering Spatial Relationships by Transformers for Domain
Generalization"): each place of a CNN's last feature map is a token of a small transformer."""

from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from afield.config.sizes import ImageSize
from afield.errors import AfieldError
from afield.models.architectures.encoder import ClassTokenTransformer
from afield.models.dry_run import dry_run
from afield.models.settings import ConvTranSettings


class ConvTran(ClassTokenTransformer):
    def __init__(
        self, trunk: Any, settings: ConvTranSettings, image_size: ImageSize, num_classes: int
    ) -> None:
        maps = dry_run(trunk, trunk.forward_features, image_size)
        if maps.ndim != 4 or getattr(trunk, "output_fmt", "NCHW") != "NCHW":
            raise AfieldError(
                f"ConvTran needs a CNN as its trunk, and {type(trunk).__name__} gives no feature "
                "map. Name a CNN, as in convtran:resnet18."
            )
        _, width, rows, columns = maps.shape
        if width % settings.heads:
            raise AfieldError(
                f"convtran.heads ({settings.heads}) must divide the trunk's {width} channels."
            )
        super().__init__(
            (_layer(width, settings) for _ in range(settings.layers)),
            width=width,
            places=rows * columns,
            learned_positions=settings.positions == "learned",
            num_classes=num_classes,
        )
        self.trunk = trunk
        if settings.mask is not None:
            self.attention_mask = neighbourhood_mask(rows, columns, settings.mask)
        if settings.start == "pooling":
            self._start_as_pooling()

    def tokenise(self, images: Tensor) -> Tensor:
        return self.trunk.forward_features(images).flatten(2).mT

    @torch.no_grad()
    def _start_as_pooling(self) -> None:
        """Make the class token the mean of the places, so that a head can be fitted at once.

        Every residual branch starts at zero but the last attention, which passes its values
        through under even weights. The trunk then never sees a random encoder's gradients.
        """
        blocks: Any = self.blocks
        for block in blocks:
            block.attn.proj.weight.zero_()
            block.mlp.fc2.weight.zero_()
        attention, width = blocks[-1].attn, self.num_features
        attention.qkv.weight[:width].zero_()
        attention.qkv.weight[2 * width :].copy_(torch.eye(width))
        attention.proj.weight.copy_(torch.eye(width))


def _layer(width: int, settings: ConvTranSettings) -> nn.Module:
    return Block(
        width,
        num_heads=settings.heads,
        mlp_ratio=(settings.mlp_width + 0.5) / width,  # timm rounds width × ratio down.
        qkv_bias=True,
        proj_drop=settings.dropout,
        attn_drop=settings.dropout,
        act_layer=nn.ReLU,
        norm_layer=nn.LayerNorm,
    )


def neighbourhood_mask(rows: int, columns: int, size: int) -> Tensor:
    """True where a token may attend: within size × size places, and to or from the class token."""
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    distance = (places.unsqueeze(0) - places.unsqueeze(1)).abs().amax(dim=-1)
    return nn.functional.pad(distance <= size // 2, (1, 0, 1, 0), value=True)
