"""The `augment` section of the settings."""

from dataclasses import dataclass
from typing import Any, Literal

from afield.config.options import setting

# DomainBed's values. Camera views scale their own changes by a setting's ratio to these.
MIN_AREA, JITTER, HUE = 0.7, 0.3, 0.3

Preset = Literal["none", "microscopy", "radiology", "aerial", "photo", "text"]
_ANY_WAY_UP = {"augment.camera": True, "augment.flip": 0.5, "augment.turn": True}
_FIXED_SIDES = {"augment.camera": True, "augment.flip": 0.0, "augment.turn": False}
# The settings that each preset stands for. A user's own overrule them.
PRESETS: dict[str, dict[str, Any]] = {
    "microscopy": _ANY_WAY_UP,
    "aerial": _ANY_WAY_UP,
    "radiology": _FIXED_SIDES,
    "text": _FIXED_SIDES,
    "photo": {"augment.flip": 0.5, "augment.turn": False},
}


@dataclass(frozen=True)
class AugmentSettings:
    """Random changes to training images. The default strengths are DomainBed's."""

    min_area: float = setting(
        MIN_AREA, "Min fraction of the area in a crop; 1 never crops or zooms", above=0, at_most=1
    )
    flip: float = setting(0.0, "Probability of a left-right flip", at_least=0, at_most=1)
    turn: bool = setting(False, "Rotate by quarter turns, and in camera views by any angle")
    jitter: float = setting(
        JITTER, "Strength of changes to brightness, contrast and saturation", at_least=0, at_most=1
    )
    hue: float = setting(HUE, "Strength of changes to the hue", at_least=0, at_most=0.5)
    grayscale: float = setting(0.1, "Probability of removing all colour", at_least=0, at_most=1)
    camera: bool = setting(
        False, "Make those changes as another camera, stain or distance would; add blur and noise"
    )
    preset: Preset = setting("none", "Sets camera, flip and turn for a kind of image")
    check: bool = setting(
        True, "Before training, leave out changes that hide the classes in the source images"
    )
    validation: bool = setting(False, "Augment validation images too, as DomainBed's code does")
