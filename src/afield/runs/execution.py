"""What "auto" means for a run's precision, compiling and augmentation on its device."""

import logging
from typing import Literal

import torch

from afield.methods.contract import Method
from afield.runs.settings import Settings
from afield.runtime.devices import choose_precision
from afield.training.augmenters import augments_on_device
from afield.training.fast.compiling import compilable_blocks, why_not_compilable

log = logging.getLogger(__name__)


def precision_of(settings: Settings, method: Method, device: torch.device) -> str:
    plain_loss = method.is_separable() and not method.needs.second_order
    return choose_precision(settings.train.precision, device, plain_loss)


def augmentation_of(settings: Settings, device: torch.device) -> Literal["host", "device"]:
    return "device" if augments_on_device(settings.augment, device) else "host"


def compiles(settings: Settings, method: Method, device: torch.device) -> bool:
    """Whether to compile. "auto" does not: it rests on private torch calls, untried on a GPU."""
    if settings.train.compile != "on":
        return False
    lack = why_not_compilable(device) if compilable_blocks(method) else "it has no plain ViT blocks"
    if lack:
        log.warning(f"The model is not compiled: {lack}.")
    return not lack
