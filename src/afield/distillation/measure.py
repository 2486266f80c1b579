"""How often a student agrees with its teacher, and how long each takes over a frame."""

import copy
from typing import Any

import numpy as np
import torch

from afield.adaptation.inputs import groups_of
from afield.distillation.split import given_classes, strata_of
from afield.inference.backends.torch import Classifier
from afield.inference.features import FeatureTable
from afield.inference.predictor import Predictor
from afield.metrics.intervals import binomial_interval
from afield.runtime.clock import thread_clock

_TIMED_FRAMES = 7


def agreement(teacher: FeatureTable, logits: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """Overall, and on the images that the teacher gives each class. Neither has a decision rule.

    With several labels, an image agrees if all of them do. Intervals count each group once.
    """
    target, groups = teacher.target, groups_of([teacher], strata_of(teacher))
    given, own = given_classes(target, teacher.logits), given_classes(target, logits)

    def fraction(same: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
        if not len(same):
            return {"images": 0, "agreement": None, "interval": None}
        ends = binomial_interval(mean := float(same.mean()), len(np.unique(groups)))
        return {"images": len(same), "agreement": mean, "interval": list(ends)}

    by_class = {
        name: fraction(own[rows, c], groups[rows]) | {"student_images": int(own[:, c].sum())}
        for c, (name, rows) in enumerate(zip(classes, given.T, strict=True))
    }
    return fraction((given == own).all(axis=1), groups) | {"classes": by_class}


def milliseconds(model: Predictor, image: Any) -> float | None:
    """The least time of one image in PyTorch on one CPU thread. None for an ONNX file."""
    if not isinstance(model, Classifier):
        return None
    if model.device.type != "cpu":
        model = Classifier(copy.deepcopy(model.module), model.metadata, "cpu")
    pixels, threads, times = [model.preprocessing(image)], torch.get_num_threads(), []
    torch.set_num_threads(1)
    try:
        for _ in range(_TIMED_FRAMES):
            began = thread_clock()
            next(model.score(pixels))
            times.append(thread_clock() - began)
    finally:
        torch.set_num_threads(threads)
    return round(1000 * min(times), 2)
