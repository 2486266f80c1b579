"""What oneDNN's matrix products save when a ViT scores images on one of AMD's CPUs.

    python benchmarks/onednn.py

It alternates between the two ways, on one thread, and prints the ratio of their CPU times.
"""

import time
from contextlib import nullcontext
from statistics import quantiles

import timm
import torch

from afield.runtime.onednn import fast_linear, uses_onednn

ROUNDS, IMAGES = 20, 2


def seconds(context):
    began = time.process_time()
    with torch.no_grad(), context():
        vit(images)
    return time.process_time() - began


if not uses_onednn():
    raise SystemExit("afield does not use oneDNN's products on this CPU.")
torch.set_num_threads(1)
vit = timm.create_model("deit_small_patch16_224", num_classes=0).eval()
images = torch.randn(IMAGES, 3, 224, 224)
rounds = [(seconds(nullcontext), seconds(fast_linear)) for _ in range(ROUNDS + 1)]
low, middle, high = quantiles([fast / plain for plain, fast in rounds[1:]], n=4)
print(f"{middle:.2f} of the time without it (quartiles {low:.2f} and {high:.2f})")
