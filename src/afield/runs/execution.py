"""What "auto" means for a run's precision, compiling and augmentation on its device."""

from typing import Literal

import torch

from afield.methods.contract import Method
from afield.methods.registry import built_in_name
from afield.runs.settings import Settings
from afield.runtime.devices import choose_precision
from afield.training.augmenters import augments_on_device
from afield.training.fast.compiling import compilable_blocks, compiling_pays


def _is_fast(settings: Settings) -> bool:
    """Whether "auto" may choose the speed-ups, which edition 1 did not have."""
    return settings.edition > 1


def precision_of(settings: Settings, method: Method, device: torch.device) -> str:
    plain_loss = _is_fast(settings) and method.is_separable() and not method.needs.second_order
    return choose_precision(settings.train.precision, device, plain_loss)


def augmentation_of(settings: Settings, device: torch.device) -> Literal["host", "device"]:
    allowed = _is_fast(settings) or settings.augment.place != "auto"
    return "device" if allowed and augments_on_device(settings.augment, device) else "host"


def compiles(settings: Settings, method: Method, device: torch.device, steps: int) -> bool:
    """Whether to compile. Not a user's method by default: it may want second derivatives."""
    wanted = settings.train.compile == "on"
    if settings.train.compile == "auto" and built_in_name(settings.method_class):
        wanted = (
            _is_fast(settings) and not method.needs.second_order and compiling_pays(device, steps)
        )
    return wanted and bool(compilable_blocks(method))
