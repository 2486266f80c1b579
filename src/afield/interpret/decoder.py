"""A small decoder from a transformer's tokens back to pixels, and its file."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from afield.config.sizes import ImageSize, grid_of, size_of
from afield.errors import AfieldError, require_known_format
from afield.files import atomic_path

FORMAT_VERSION = 1
PICTURE_SIDE = 160
# As a fraction of each channel's variance. With less, stylized tokens decode to noise.
_PENALTY = 0.01


@dataclass(frozen=True)
class Decoder:
    """For each block, one linear map from a token to its patch. The last row is the bias."""

    maps: list[Tensor]

    def __call__(self, tokens: Tensor, block: int, size: ImageSize = 1) -> Tensor:
        """From batch × places × channels to images from 0 to 1, of the shape of `size`."""
        patches = _with_ones(tokens.cpu()) @ self.maps[block]
        grid = grid_of(tokens.shape[1], size)
        patch = math.isqrt(patches.shape[-1] // 3)
        return F.pixel_shuffle(patches.mT.unflatten(-1, grid), patch)


def fit_decoder(batches: Iterable[tuple[Sequence[Tensor], Tensor]]) -> Decoder:
    """Fit a decoder by ridge regression. A batch is each block's tokens and their 0..1 images."""
    grams: dict[int, Tensor] = {}
    products: dict[int, Tensor] = {}
    for by_block, images in batches:
        for block, tokens in enumerate(by_block):
            inputs = _with_ones(tokens.cpu()).flatten(0, 1).double()
            patches = _patches(images, tokens.shape[1]).double()
            grams[block] = grams.get(block, 0) + inputs.T @ inputs
            products[block] = products.get(block, 0) + inputs.T @ patches
    return Decoder([_solve(grams[block], products[block]) for block in grams])


def _with_ones(tokens: Tensor) -> Tensor:
    return F.pad(tokens.float(), (0, 1), value=1)


def _patches(images: Tensor, count: int) -> Tensor:
    patch = math.ceil(PICTURE_SIDE / math.sqrt(count))
    rows, columns = grid_of(count, size_of(images.shape[-1], images.shape[-2]))
    resized = F.interpolate(
        images, (rows * patch, columns * patch), mode="bilinear", antialias=True
    )
    return F.pixel_unshuffle(resized, patch).permute(0, 2, 3, 1).flatten(0, 2)


def _solve(gram: Tensor, product: Tensor) -> Tensor:
    spread = (gram.diag() - gram[-1] ** 2 / gram[-1, -1]).clamp(min=0)
    penalty = _PENALTY * spread + 1e-6  # A channel may be constant.
    return torch.linalg.solve(gram + penalty.diag(), product).float().contiguous()


def save_decoder(path: Path, decoder: Decoder, fitted_to: str) -> None:
    about = json.dumps({"format_version": FORMAT_VERSION, "fitted_to": fitted_to})
    tensors = {str(block): each for block, each in enumerate(decoder.maps)}
    with atomic_path(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {"afield": about}))


def load_decoder(path: Path, fitted_to: str) -> Decoder | None:
    """The stored decoder, unless there is none or it belongs to other weights."""
    if not path.is_file():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["afield"])
        require_known_format(path, about["format_version"], FORMAT_VERSION)
        if about["fitted_to"] != fitted_to:
            return None
        tensors = safetensors.torch.load_file(path)
        return Decoder([tensors[str(block)] for block in range(len(tensors))])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise AfieldError(f"The decoder {path} is damaged. Pass --refit to replace it.") from error
