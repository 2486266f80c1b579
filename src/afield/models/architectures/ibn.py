"""ResNet with IBN-b (Pan et al., 2018), with the tensor names of the published checkpoints."""

from typing import Any

import timm
from torch import Tensor, nn


def resnet_ibn_b(depth: int, num_classes: int) -> nn.Module:
    """A ResNet with instance norms in its stem and at the end of its first two stages."""
    network: Any = timm.create_model(f"resnet{depth}", num_classes=num_classes)
    network.bn1 = nn.InstanceNorm2d(64, affine=True)
    for stage, info in zip(
        (network.layer1, network.layer2), network.feature_info[1:], strict=False
    ):
        block = stage[-1]
        block.IN = nn.InstanceNorm2d(info["num_chs"], affine=True)
        final_relu = block.act3 if hasattr(block, "act3") else block.act2
        final_relu.register_forward_pre_hook(_NormaliseInput(block.IN))
    return network


class _NormaliseInput:
    """Puts the norm between the residual sum and the ReLU, without a copy of timm's block."""

    def __init__(self, norm: nn.Module) -> None:
        self.norm = norm

    def __call__(self, relu: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return self.norm(inputs[0])
