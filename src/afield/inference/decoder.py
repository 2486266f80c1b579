"""A small decoder from a transformer's tokens back to pixels, and its file."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.errors import AfieldError
from afield.files import atomic_path

FORMAT_VERSION = 1
_WIDTH, _BATCH, _RATE = 192, 16, 3e-3
_PIXELS_PER_TOKEN = 8


class Decoder(nn.Module):
    """From batch × places × channels to images from 0 to 1, with eight pixels a token each way."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, _WIDTH))
        self.mix = nn.Sequential(*_convolution(_WIDTH, _WIDTH), nn.Conv2d(_WIDTH, _WIDTH, 1))
        self.enlarge = nn.Sequential(
            nn.Conv2d(_WIDTH, 16 * 24, 1),
            nn.PixelShuffle(4),
            nn.GELU(),
            *_convolution(24, 24),
            nn.Conv2d(24, 4 * 3, 3, padding=1, padding_mode="replicate"),
            nn.PixelShuffle(2),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        side = math.isqrt(tokens.shape[1])
        maps = self.embed(tokens).mT.unflatten(-1, (side, side))
        return self.enlarge(maps + self.mix(maps)) + 0.5


def _convolution(inputs: int, outputs: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="replicate"), nn.GELU()


def decoded_size(tokens: Tensor) -> int:
    return _PIXELS_PER_TOKEN * math.isqrt(tokens.shape[1])


def fit_decoder(
    tokens: Tensor, pixels: Tensor, steps: int, advance: Callable[[int], None]
) -> Decoder:
    """Fit by least squares. `pixels` are the tokens' images, as bytes, of `decoded_size`."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        decoder = Decoder(tokens.shape[-1]).to(tokens.device)
        optimizer = torch.optim.AdamW(decoder.parameters(), _RATE, weight_decay=0.1)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / 50, 1 - step / steps)
            chosen = torch.randint(len(tokens), (_BATCH,))
            F.mse_loss(decoder(tokens[chosen].float()), pixels[chosen] / 255).backward()
            optimizer.step()
            optimizer.zero_grad()
            advance(1)
    return decoder.eval()


def save_decoder(path: Path, decoder: Decoder, fitted_to: str) -> None:
    about = json.dumps({"format_version": FORMAT_VERSION, "fitted_to": fitted_to})
    tensors = {name: each.cpu().contiguous() for name, each in decoder.state_dict().items()}
    with atomic_path(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {"afield": about}))


def load_decoder(path: Path, fitted_to: str) -> Decoder | None:
    """The stored decoder, unless there is none or it belongs to other weights."""
    if not path.is_file():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["afield"])
        if about["format_version"] > FORMAT_VERSION:
            raise AfieldError(f"{path} was written by a newer afield. Upgrade to open it.")
        if about["fitted_to"] != fitted_to:
            return None
        tensors = safetensors.torch.load_file(path)
        decoder = Decoder(len(tensors["embed.0.weight"]))
        decoder.load_state_dict(tensors)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise AfieldError(f"The decoder {path} is damaged. Pass --refit to replace it.") from error
    return decoder.eval()
