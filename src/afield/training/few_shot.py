"""Tuning a finished model on the labelled images of a new site, for `afield adapt`."""

import copy
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from afield.inference.extract import to_input
from afield.inference.scoring import Loader
from afield.methods.contract import Method
from afield.seeds import stream
from afield.training.augmentation.settings import AugmentSettings
from afield.training.loader import AugmentedLoader

_BATCH, _EPOCHS, _LEAST_STEPS, _MOST_STEPS = 8, 5, 30, 300
_RATE = 2e-5
# The site is the target, so its colours are kept; and nothing says that its images may be mirrored.
_AUGMENT = AugmentSettings(min_area=0.7, flip=0, jitter=0.2, hue=0, grayscale=0)


def steps_for(images: int) -> int:
    return int(np.clip(_EPOCHS * images // _BATCH, _LEAST_STEPS, _MOST_STEPS))


def tune_copy(
    method: Method,
    temperature: float,
    loader: Loader,
    indices: np.ndarray,
    advance: Callable[[int], None],
) -> Method:
    """A copy whose backbone is tuned on these images, under its fixed head.

    With so few labels the head stays as it is, which also keeps the classes that have none, and
    the weights are averaged over the last two thirds of the steps.
    """
    tuned, rng = copy.deepcopy(method).eval(), stream("few shot")  # Batch statistics stay too.
    parameters = list(tuned.backbone.requires_grad_().parameters())
    optimizer = torch.optim.AdamW(parameters, _RATE, weight_decay=0)
    average = torch.optim.swa_utils.AveragedModel(tuned.backbone)
    labels, steps = loader.labels[indices], steps_for(len(indices))
    odds = 1 / np.bincount(labels)[labels]
    drawn = rng.choice(indices, steps * _BATCH, p=odds / odds.sum())
    batches = AugmentedLoader.of(loader, _AUGMENT).pixels(drawn.reshape(steps, _BATCH).tolist())
    device = loader.runtime.device
    for step, (batch, views) in enumerate(batches):
        optimizer.param_groups[0]["lr"] = _RATE * min(1, 10 * (step + 1) / steps)
        targets = torch.from_numpy(loader.labels[batch]).to(device)
        logits = tuned(to_input(views, tuned.backbone.spec, device)) / temperature
        tuned.zero_grad()
        F.cross_entropy(logits, targets).backward()
        nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        if step >= steps // 3:
            average.update_parameters(tuned.backbone)
        advance(1)
    tuned.zero_grad()
    tuned.backbone.load_state_dict(average.module.state_dict())
    return tuned
