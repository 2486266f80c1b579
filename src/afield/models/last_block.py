"""Skipping the last block's computation for patch tokens that nothing reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from afield.models.architectures.encoder import ClassTokenTransformer


@contextmanager
def class_token_only(network: Any) -> Iterator[None]:
    """Run the last block's projection and MLP on the class token alone, where that is all it takes.

    The residual sums broadcast that row, so the class token is exact and the patches are not.
    """
    if not _reads_class_token_only(network):
        yield
        return
    last = network.blocks[-1]
    with last.attn.proj.register_forward_pre_hook(_cut), last.norm2.register_forward_pre_hook(_cut):
        yield


def _cut(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :1]


def _reads_class_token_only(network: Any) -> bool:
    plain_vit = type(network) is VisionTransformer and network.global_pool == "token"
    if not (plain_vit or isinstance(network, ClassTokenTransformer)):
        return False
    last = network.blocks[-1]
    # A hook, be it stylization's or a method's, may read the patches.
    watched = any(each._forward_hooks for each in (*last.modules(), network.blocks, network.norm))
    return type(last) is Block and not watched and not getattr(network, "grad_checkpointing", False)
