"""The `model` and `convtran` sections of the settings."""

from dataclasses import dataclass
from typing import Literal

from afield.errors import AfieldError
from afield.options import setting

DEFAULT_BACKBONE = "facebook/dinov2-small"
MAX_IMAGE_SIZE = 2048


@dataclass(frozen=True)
class ModelSettings:
    """What computes the features."""

    backbone: str = setting(
        DEFAULT_BACKBONE, "A name from `afield list`, timm or the Hub; a folder"
    )
    weights: str | None = setting(None, "A file or run to start from, not the published weights")
    pretrained: bool = setting(True, "Start from the published weights; false starts at random")
    image_size: int | None = setting(
        None,
        "Side of the input in pixels; unset, the backbone's",
        at_least=8,
        at_most=MAX_IMAGE_SIZE,
    )
    patch_grid: int | None = setting(
        None, "With image_size unset, a ViT sees at most this many patches a side", at_least=2
    )
    pool: Literal["native", "token+mean"] = setting(
        "native", "token+mean joins the mean patch to a ViT's class token"
    )
    drop_patches: float = setting(
        0.0, "Share of a plain ViT's patches left out in training", at_least=0, below=1
    )
    dropout: float = setting(0.0, "Dropout on the pooled feature", at_least=0, below=1)
    freeze_batch_norm: bool = setting(True, "Keep pretrained batch-norm statistics as they are")
    tune: Literal["all", "attention", "head"] = setting(
        "all", "What trains; attention means a pretrained transformer's attention and norms"
    )


@dataclass(frozen=True)
class ConvTranSettings:
    """ConvTran's encoder."""

    layers: int = setting(2, "Encoder layers", at_least=1, at_most=64)
    heads: int = setting(2, "Attention heads", at_least=1)
    mlp_width: int = setting(1024, "Width of the MLP's hidden layer", at_least=1, at_most=65536)
    positions: Literal["learned", "sinusoidal"] = setting("learned", "The position embedding")
    mask: int | None = setting(None, "Each place sees only its k × k neighbourhood", at_least=1)
    dropout: float = setting(0.1, "Dropout in the encoder", at_least=0, below=1)
    start: Literal["random", "pooling"] = setting(
        "random", "pooling starts a fresh encoder as the average of the trunk's places"
    )

    def __post_init__(self) -> None:
        if self.mask is not None and self.mask % 2 == 0:
            raise AfieldError(f"Setting convtran.mask must be odd, to have a centre: {self.mask}.")
