"""The backbone interface: normalised images in, one float32 feature vector per image out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from timm.layers import Attention, PatchDropout, PatchDropoutWithIndices
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from afield.errors import AfieldError
from afield.models.architectures.convtran import ConvTran
from afield.models.architectures.encoder import ClassTokenTransformer
from afield.models.architectures.from_transformers import pooled_feature
from afield.models.dry_run import dry_run
from afield.models.spec import BackboneSpec
from afield.runtime.devices import full_float32

_MIXSTYLE_STRIDES = (4, 8, 16)
_MOST_TOKENS_UNFUSED = 300  # Beyond that, attention matrices would cost too much memory.


class Backbone(nn.Module):
    """Wraps any network. Mixed precision ends here, so heads and losses are always float32.

    Attributes:
        network: The timm-like or user's module inside.
        spec: How to build it again, and the input that it expects.
        num_features: The width of the feature.
        fresh: Names of the network's parameters that no pretrained weights filled.
        ignored: By key, the settings that cannot apply to the network, and what happens instead.
        trainable: Names of the parameters that `model.tune` trains.
        patch_size: The side of a ViT's patches, in a backbone that a run starts from.
        autocast_dtype: The lower precision that the trainer has asked for, if any.
    """

    def __init__(
        self,
        network: nn.Module,
        spec: BackboneSpec,
        *,
        dropout: float = 0.0,
        fresh: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__()
        self.network: Any = network
        self.spec, self.fresh = spec, fresh
        self.ignored: dict[str, str] = {}
        self.trainable: list[str] = []
        self.patch_size: int | None = None
        self.dropout = nn.Dropout(dropout)
        self.before_pooling = nn.Identity()  # A place for hooks, whatever the network.
        self.autocast_dtype: torch.dtype | None = None
        self._frozen_norms: list[nn.Module] = []
        self._unfused: list[Any] = []
        self.num_features = dry_run(self, self, spec.image_size).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        with self._autocast(images):
            if hasattr(self.network, "forward_features") and hasattr(self.network, "forward_head"):
                features = self._pool(self.before_pooling(self.network.forward_features(images)))
            elif self.spec.architecture.arguments.get("pooled"):
                features = self.before_pooling(pooled_feature(self.network, images))
            else:
                features = self.before_pooling(self.network(images))
        features = _as_vectors(features).float()
        if self.spec.pool == "unit":
            features = nn.functional.normalize(features)
        return self.dropout(features)

    @property
    def has_class_token(self) -> bool:
        """Whether every block puts out a class token, which the final norm can be applied to."""
        known = isinstance(self.network, VisionTransformer | ClassTokenTransformer)
        return known and self.network.cls_token is not None

    @property
    def depth(self) -> int:
        """The number of transformer blocks. Needs `has_class_token`."""
        return len(self.network.blocks)

    def forward_with_block(self, images: Tensor, block: int) -> tuple[Tensor, Tensor]:
        """The feature, and what it would be if the network ended at `block`."""
        outputs: list[Tensor] = []
        with self.network.blocks[block].register_forward_hook(
            lambda module, inputs, tokens: outputs.append(tokens)
        ):
            features = self(images)
        if block % self.depth == self.depth - 1:
            return features, features
        with self._autocast(images):
            early = self._pool(self.network.norm(outputs[0]))
        return features, self.dropout(early.float())

    def convolution_stages(self) -> list[nn.Module]:
        """A CNN's (or ConvTran trunk's) stages at strides 4, 8 and 16; none for a transformer."""
        cnn = self.network.trunk if isinstance(self.network, ConvTran) else self.network
        if hasattr(cnn, "num_prefix_tokens") or getattr(cnn, "output_fmt", "NCHW") != "NCHW":
            return []
        names = {stage["reduction"]: stage["module"] for stage in getattr(cnn, "feature_info", ())}
        names = names or {stride: f"layer{i + 1}" for i, stride in enumerate(_MIXSTYLE_STRIDES)}
        modules = dict(cnn.named_modules())
        return [modules[names[s]] for s in _MIXSTYLE_STRIDES if names.get(s) in modules]

    def add_input_channel(self) -> None:
        """Take a fourth input channel, whose filters start as copies of channel 0's."""
        if hasattr(self.network, "add_input_channel"):
            self.network.add_input_channel()
            return
        convolutions = (each for each in self.network.modules() if isinstance(each, nn.Conv2d))
        stem = next(convolutions, None)
        if stem is None or stem.in_channels != 3 or stem.groups != 1:
            raise AfieldError(
                f"{self.spec.name} has no first convolution to give a fourth channel."
            )
        wider = torch.cat([stem.weight, stem.weight[:, :1]], dim=1).detach()
        stem.weight, stem.in_channels = nn.Parameter(wider), 4

    def drop_patches(self, fraction: float) -> bool:
        """Set a ViT's patch dropout rate. False for a network that needs all its patches."""
        if not fraction or not isinstance(self.network, VisionTransformer | Eva):
            return False
        # Rotary positions are applied in every block, so they need to know which patches are left.
        dropout: Any = PatchDropoutWithIndices if isinstance(self.network, Eva) else PatchDropout
        self.network.patch_drop = dropout(fraction, self.network.num_prefix_tokens)
        return True

    def compute_in(self, dtype: torch.dtype | None) -> None:
        """Set the autocast dtype, or None for float32, on the device that the weights are on.

        On a CPU in bfloat16, two plain products take half the time of fused attention or less.
        """
        self.autocast_dtype = dtype
        while self._unfused:
            self._unfused.pop().fused_attn = True
        positions = getattr(self.network, "pos_embed", None)
        if dtype is None or not isinstance(positions, Tensor) or not positions.is_cpu:
            return
        if positions[..., 0].numel() <= _MOST_TOKENS_UNFUSED:
            self._unfused = [m for m in self.modules() if isinstance(m, Attention) and m.fused_attn]
            for attention in self._unfused:
                attention.fused_attn = False

    def freeze_batch_norm(self) -> None:
        """Freeze batch-norm running statistics, except in layers that have none yet."""
        self._frozen_norms = [
            module
            for module in self.network.modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
            and module.running_var is not None
            and bool((module.running_var != 1).any())
        ]
        self.train(self.training)

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        for norm in self._frozen_norms:
            norm.eval()
        return self

    def _pool(self, output: Tensor) -> Tensor:
        feature = self.network.forward_head(output, pre_logits=True)
        if self.spec.pool == "token+mean":
            patches = output[:, self.network.num_prefix_tokens :]
            return torch.cat([feature, patches.mean(dim=1)], dim=1)
        if self.spec.pool == "token+native":  # Such a network may norm only after it has pooled.
            return torch.cat([self.network.fc_norm(output[:, 0]), feature], dim=1)
        return feature

    @contextmanager
    def _autocast(self, images: Tensor) -> Iterator[None]:
        device, enabled = images.device, self.autocast_dtype is not None
        with (
            torch.autocast(device.type, self.autocast_dtype, enabled=enabled),
            full_float32(device),
        ):
            yield


def set_precision(model: nn.Module, precision: str) -> None:
    """Let every backbone in `model` compute in `precision`. Weights stay float32."""
    for module in model.modules():
        if isinstance(module, Backbone):
            module.compute_in(None if precision == "float32" else getattr(torch, precision))


def _as_vectors(output: Any) -> Tensor:
    """One vector per image from whatever a user's module returns."""
    if isinstance(output, Mapping):  # A transformers module whose stored spec is not `pooled`.
        states = output.get("last_hidden_state", output.get("logits"))
        output = states[:, 0] if states is not None and states.ndim == 3 else states
    if not isinstance(output, Tensor) or not 2 <= output.ndim <= 4:
        raise AfieldError(
            "A backbone must return a tensor: batch × features, batch × tokens × channels, "
            "or batch × channels × height × width."
        )
    return output if output.ndim == 2 else output.mean(dim=1 if output.ndim == 3 else (2, 3))
