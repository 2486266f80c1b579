"""T2T-ViT-14 (Yuan et al., 2021), with the tensor names of the published checkpoints."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from afield.config.sizes import ImageSize, width_height
from afield.models.architectures.encoder import ClassTokenTransformer, initialise_linear

TOKEN_WIDTH = 64
STRIDE = 16


class TokenAttention(nn.Module):
    """One head that narrows its input to 64 channels. The skip connection goes through V."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = width**-0.5  # The input's width, not the head's: the weights expect it.
        self.qkv = nn.Linear(width, 3 * TOKEN_WIDTH, bias=False)
        self.proj = nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        # The fused kernels, which never hold the 3136 × 3136 matrix, want an axis of heads.
        queries, keys, values = self.qkv(x).unsqueeze(1).chunk(3, dim=-1)
        attended = F.scaled_dot_product_attention(queries, keys, values, scale=self.scale)
        return (values + self.proj(attended)).squeeze(1)


class TransformerTokenLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = TokenAttention(width)
        self.norm2 = nn.LayerNorm(TOKEN_WIDTH)
        self.mlp = Mlp(TOKEN_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class PerformerTokenLayer(nn.Module):
    """Attention at linear cost, through fixed random features φ(u) = exp(w u − |u|² / 2) / √32."""

    w: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        features = TOKEN_WIDTH // 2
        directions = nn.init.orthogonal_(torch.empty(features, TOKEN_WIDTH))
        self.register_buffer("w", directions * math.sqrt(features))
        self.norm1 = nn.LayerNorm(width)
        self.kqv = nn.Linear(width, 3 * TOKEN_WIDTH)
        self.proj = nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH)
        self.dropout = nn.Dropout(0.1)
        self.norm2 = nn.LayerNorm(TOKEN_WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH), nn.GELU(), nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        keys, queries, values = self.kqv(self.norm1(x)).chunk(3, dim=-1)
        with torch.autocast(x.device.type, enabled=False):
            keys, queries = self._random_features(keys), self._random_features(queries)
            total = queries @ keys.sum(dim=1).unsqueeze(-1)
            attended = queries @ (keys.mT @ values.float()) / (total + 1e-8)
        x = values + self.dropout(self.proj(attended.to(values.dtype)))
        return x + self.dropout(self.mlp(self.norm2(x)))

    def _random_features(self, vectors: Tensor) -> Tensor:
        u = vectors.float()
        exponent = u @ self.w.float().T - u.square().sum(dim=-1, keepdim=True) / 2
        return exponent.exp() / math.sqrt(len(self.w))


class TokensToToken(nn.Module):
    """Three soft splits into overlapping patches, with a token layer after the first two."""

    def __init__(self, performer: bool, width: int) -> None:
        super().__init__()
        layer = PerformerTokenLayer if performer else TransformerTokenLayer
        self.attention1 = layer(3 * 7 * 7)
        self.attention2 = layer(TOKEN_WIDTH * 3 * 3)
        self.project = nn.Linear(TOKEN_WIDTH * 3 * 3, width)
        self.apply(initialise_linear)

    def forward(self, images: Tensor) -> Tensor:
        tokens = F.unfold(images, 7, stride=4, padding=2).mT
        rows = (images.shape[-2] + 1) // 4
        for layer in (self.attention1, self.attention2):
            maps, rows = layer(tokens).mT.unflatten(-1, (rows, -1)), (rows + 1) // 2
            tokens = F.unfold(maps, 3, stride=2, padding=1).mT
        return self.project(tokens)


class T2TViT(ClassTokenTransformer):
    def __init__(self, performer: bool, image_size: ImageSize, num_classes: int) -> None:
        width = 384
        super().__init__(
            (
                Block(width, num_heads=6, mlp_ratio=3, qkv_bias=False, norm_layer=nn.LayerNorm)
                for _ in range(14)
            ),
            width=width,
            places=math.prod(side // STRIDE for side in width_height(image_size)),
            learned_positions=False,
            num_classes=num_classes,
        )
        self.tokens_to_token = TokensToToken(performer, width)

    def tokenise(self, images: Tensor) -> Tensor:
        return self.tokens_to_token(images)

    def add_input_channel(self) -> None:
        """Take a fourth channel, treated at first like channel 0."""
        layer: Any = self.tokens_to_token.attention1
        norm = layer.norm1
        projection = layer.kqv if isinstance(layer, PerformerTokenLayer) else layer.attn.qkv
        for module, name in ((norm, "weight"), (norm, "bias"), (projection, "weight")):
            old = getattr(module, name)
            wider = torch.cat([old, old[..., : 7 * 7]], dim=-1)
            setattr(module, name, nn.Parameter(wider.detach(), old.requires_grad))
        norm.normalized_shape, projection.in_features = (4 * 7 * 7,), 4 * 7 * 7
