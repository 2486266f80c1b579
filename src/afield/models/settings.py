"""The `model` and `convtran` sections of the settings."""

from dataclasses import dataclass
from typing import Literal

from afield.config.options import setting
from afield.config.sizes import ImageSize
from afield.errors import AfieldError

DEFAULT_BACKBONE = "facebook/dinov2-small"


@dataclass(frozen=True)
class ModelSettings:
    """The backbone and which of its parameters train."""

    backbone: str = setting(
        DEFAULT_BACKBONE, "A name from `afield list backbones`, timm or the Hub, or a folder"
    )
    weights: str | None = setting(None, "Initial weights: a file or a run")
    pretrained: bool = setting(True, "Use pretrained weights; false initialises randomly")
    image_size: ImageSize | None = setting(
        None, "Input side in pixels, or WIDTHxHEIGHT; default the backbone's"
    )
    keep_aspect: bool = setting(
        True, "If image_size is unset, give oblong sources an input of their shape"
    )
    patch_grid: int | None = setting(
        None, "Max patches per side of a ViT's input, if image_size is unset", at_least=2
    )
    pool: Literal["native", "token+mean"] = setting(
        "native", "Pooling; token+mean concatenates a ViT's class token and mean patch token"
    )
    drop_patches: float = setting(0.0, "Patch dropout rate of a ViT", at_least=0, below=1)
    dropout: float = setting(0.0, "Dropout on the pooled feature", at_least=0, below=1)
    freeze_batch_norm: bool = setting(True, "Freeze pretrained batch-norm statistics")
    tune: Literal["all", "attention", "head"] = setting(
        "all", "Layers to fine-tune; attention means a pretrained transformer's attention and norms"
    )
    mean: tuple[float, ...] | None = setting(
        None, "Subtracted from R, G and B in 0 to 1; default the backbone's", at_least=0, at_most=1
    )
    std: tuple[float, ...] | None = setting(
        None, "What R, G and B are then divided by; default the backbone's", above=0
    )

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            if (values := getattr(self, name)) is not None and len(values) not in (1, 3):
                raise AfieldError(f"Setting model.{name} takes 1 or 3 numbers, not {len(values)}.")


@dataclass(frozen=True)
class ConvTranSettings:
    """ConvTran's encoder."""

    layers: int = setting(2, "Encoder layers", at_least=1, at_most=64)
    heads: int = setting(2, "Attention heads", at_least=1)
    mlp_width: int = setting(1024, "Width of the MLP's hidden layer", at_least=1, at_most=65536)
    positions: Literal["learned", "sinusoidal"] = setting("learned", "The position embedding")
    mask: int | None = setting(None, "Size k of a local k × k attention window", at_least=1)
    dropout: float = setting(0.1, "Dropout in the encoder", at_least=0, below=1)
    start: Literal["random", "pooling"] = setting(
        "random", "Encoder initialisation; pooling makes it global average pooling"
    )

    def __post_init__(self) -> None:
        if self.mask is not None and self.mask % 2 == 0:
            raise AfieldError(f"Setting convtran.mask must be odd, to have a centre: {self.mask}.")
