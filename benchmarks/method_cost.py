"""The time of one step of each method, as a multiple of ERM's.

    python benchmarks/method_cost.py

DeiT-Small at 112 pixels, three sources of eight images, the optimizer included.
"""

import time

import numpy as np
import torch

from afield.methods.contract import Batch
from afield.methods.registry import BUILT_IN
from afield.models.backbone import set_precision
from afield.runs.build import build_backbone, build_method
from afield.runs.settings import resolve_settings
from afield.runtime.devices import choose_precision
from afield.training.optimizers import Optimizers

SIZE, EACH = 112, 8


def stepper(name):
    flags = {"recipe": "tfs-vit", "method": name, "stylize": "none", "image_size": SIZE}
    settings = resolve_settings(flags | {"batch_size": EACH}, None, {"model.pretrained": False})
    method = build_method(settings, build_backbone(settings)[0], "abcdefg", "xyz").train()
    set_precision(method, choose_precision("auto", torch.device("cpu")))
    optimizers = Optimizers(method, settings.optim)
    images, labels = torch.randn(3 * EACH, 3, SIZE, SIZE), torch.randint(7, (3 * EACH,))
    domains = torch.arange(3).repeat_interleave(EACH)

    def two_steps():  # DANN alternates.
        began = time.perf_counter()
        for step in range(2):
            batch = Batch(images, labels, domains, (EACH,) * 3, step, np.random.default_rng(step))
            for update in method.updates(batch):
                optimizers.apply(update)
        return time.perf_counter() - began

    two_steps()
    return two_steps


if __name__ == "__main__":
    erm = stepper("erm")
    for name in [name for name in BUILT_IN if name not in ("erm", "swad")]:
        print(f"{name:10} {stepper(name)() / erm():.1f}", flush=True)
