"""Random crops, flips and colour changes of training images."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from afield.config.options import setting
from afield.data.images.preprocess import resize
from afield.data.loading.camera import camera_view
from afield.data.loading.trivial_augment import trivial_augment
from afield.errors import AfieldError

_ASPECT_RANGE = (3 / 4, 4 / 3)

Preset = Literal["none", "microscopy", "radiology", "aerial", "photo", "text"]
_ANY_WAY_UP = {"augment.camera": True, "augment.flip": 0.5, "augment.turn": True}
_FIXED_SIDES = {"augment.camera": True, "augment.flip": 0.0}
# The settings that each preset stands for. A user's own overrule them.
PRESETS: dict[str, dict[str, Any]] = {
    "microscopy": _ANY_WAY_UP,
    "aerial": _ANY_WAY_UP,
    "radiology": _FIXED_SIDES,
    "text": _FIXED_SIDES,
    "photo": {"augment.turn": False},
}


@dataclass(frozen=True)
class AugmentSettings:
    """Training images are cropped, flipped, jittered and greyed. The defaults are DomainBed's."""

    min_area: float = setting(0.7, "Least share of an image that a crop keeps", above=0, at_most=1)
    flip: float = setting(0.5, "Chance of a left-right flip", at_least=0, at_most=1)
    jitter: float = setting(
        0.3, "Greatest change of brightness, contrast and saturation", at_least=0, at_most=1
    )
    hue: float = setting(0.3, "Greatest turn of the hue", at_least=0, at_most=0.5)
    grayscale: float = setting(0.1, "Chance of losing all colour", at_least=0, at_most=1)
    trivial: float | None = setting(
        None, "Chance of one more change, as in TrivialAugment", at_least=0, at_most=1
    )
    turn: bool = setting(False, "Rotate by quarter turns, and in camera views by any angle")
    camera: bool = setting(
        False, "Simulate other cameras (scale, blur, noise, tone, stain) in place of the above"
    )
    preset: Preset = setting("none", "Sets camera, flip and turn for a kind of image")
    validation: bool = setting(False, "Augment validation images too, as DomainBed's code does")
    place: Literal["auto", "host", "device"] = setting(
        "auto", "Where training images are augmented; auto is the device on CUDA"
    )

    def __post_init__(self) -> None:
        if self.place == "device" and self.host_only:
            name = self.host_only[0]
            raise AfieldError(f"With augment.place=device, set augment.{name}=0: it needs Pillow.")

    @property
    def host_only(self) -> list[str]:
        """The changes in use that a device cannot make."""
        return [name for name in ("trivial", "turn", "camera") if getattr(self, name)]


class Changes(NamedTuple):
    """What is done to an image of the size `whole`. `colours` has names and amounts, in order."""

    whole: tuple[int, int]
    box: tuple[int, int, int, int]
    flip: bool
    colours: list[tuple[str, float]]
    grey: bool


def draw_changes(
    whole: tuple[int, int], settings: AugmentSettings, rng: np.random.Generator
) -> Changes:
    box, flip = random_box(*whole, settings.min_area, rng), rng.random() < settings.flip
    ranges = [(name, 1, settings.jitter) for name in ("brightness", "contrast", "saturation")]
    ranges.append(("hue", 0, settings.hue))
    colours = [
        (name, rng.uniform(neutral - reach, neutral + reach))
        for name, neutral, reach in (ranges[index] for index in rng.permutation(len(ranges)))
        if reach
    ]
    return Changes(whole, box, flip, colours, rng.random() < settings.grayscale)


def augment(
    image: Image.Image, size: int, settings: AugmentSettings, rng: np.random.Generator
) -> Image.Image:
    """torchvision's transforms, with draws from `rng` so that threads cannot reorder them."""
    from torchvision.transforms.v2 import functional as ops

    if settings.turn:
        image = image.rotate(90 * int(rng.integers(4)), expand=True)
    if settings.camera:
        image = ops.horizontal_flip(image) if rng.random() < settings.flip else image
        return camera_view(image, size, rng, mirrors=settings.flip > 0, turns=settings.turn)
    changes = draw_changes(image.size, settings, rng)
    image = resize(image.crop(changes.box), size)
    if changes.flip:
        image = ops.horizontal_flip(image)
    for name, amount in changes.colours:
        image = getattr(ops, f"adjust_{name}")(image, amount)
    if changes.grey:
        image = ops.rgb_to_grayscale(image, num_output_channels=3)
    return trivial_augment(image, rng) if rng.random() < (settings.trivial or 0) else image


def random_box(
    width: int, height: int, min_area: float, rng: np.random.Generator
) -> tuple[int, int, int, int]:
    """Left, top, right and bottom of a random resized crop. An area of 1 keeps the whole image."""
    if min_area == 1:
        return 0, 0, width, height
    for _ in range(10):
        area = width * height * rng.uniform(min_area, 1)
        aspect = math.exp(rng.uniform(*np.log(_ASPECT_RANGE)))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
            return left, top, left + across, top + down
    return _central_box(width, height)


def reachable_box(width: int, height: int, min_area: float) -> tuple[int, int, int, int]:
    """The part of an image that crops come from. No random one fits a very elongated image."""
    # The margin is for the rounding of a crop's sides.
    elongated = max(width, height) * min_area > (min(width, height) + 1) * _ASPECT_RANGE[1]
    return _central_box(width, height) if elongated and min_area < 1 else (0, 0, width, height)


def _central_box(width: int, height: int) -> tuple[int, int, int, int]:
    across = min(width, round(height * _ASPECT_RANGE[1]))
    down = min(height, round(width / _ASPECT_RANGE[0]))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
