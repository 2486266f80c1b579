"""The class-token transformer that T2T-ViT and ConvTran put on top of their tokenisers."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


def sinusoid_table(length: int, width: int) -> Tensor:
    """1 × length × width: sin(p / 10000^(2i / width)) in column 2i, its cosine in column 2i + 1."""
    column = torch.arange(width)
    exponent = (column - column % 2).double() / width
    angle = torch.arange(length).double().unsqueeze(1) / 10000**exponent
    return torch.where(column % 2 == 0, angle.sin(), angle.cos()).float().unsqueeze(0)


class ClassTokenTransformer(nn.Module):
    """Tokens, a class token, blocks and a head, under timm's names. Subclasses `tokenise`."""

    num_prefix_tokens: int
    attention_mask: Tensor | None

    def __init__(
        self,
        blocks: Iterable[nn.Module],
        *,
        width: int,
        places: int,
        learned_positions: bool,
        num_classes: int,
    ) -> None:
        super().__init__()
        self.num_features = width
        self.num_prefix_tokens = 1
        self.cls_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, width), std=0.02))
        if learned_positions:
            positions = nn.init.trunc_normal_(torch.empty(1, places + 1, width), std=0.02)
        else:
            positions = sinusoid_table(places + 1, width)
        self.pos_embed = nn.Parameter(positions, requires_grad=learned_positions)
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, num_classes) if num_classes else nn.Identity()
        self.register_buffer("attention_mask", None, persistent=False)
        self.blocks.apply(initialise_linear)

    def tokenise(self, images: Tensor) -> Tensor:
        """The images' tokens: batch × positions × width."""
        raise NotImplementedError

    def encode(self, tokens: Tensor) -> Tensor:
        """The class token and the places after the last block, before the final norm."""
        x = torch.cat([self.cls_token.expand(len(tokens), -1, -1), tokens], dim=1) + self.pos_embed
        for block in self.blocks:
            x = block(x, attn_mask=self.attention_mask)
        return x

    def forward_features(self, images: Tensor) -> Tensor:
        return self.norm(self.encode(self.tokenise(images)))

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        return tokens[:, 0] if pre_logits else self.head(tokens[:, 0])

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


def initialise_linear(module: nn.Module) -> None:
    """The usual initialisation of a ViT's linear layers."""
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
