"""The file size and time a frame of runs, beside eager float32 DINOv2-small at 224 pixels.

python benchmarks/frame_times.py RUN...

One image at a time on one thread, already at the input size. The models take turns, and each one's
least CPU time counts, so that a busy machine slows them all alike.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import sys
import time
from functools import partial

import torch

import afield
from afield.config.sizes import height_width
from afield.exporters.agreement import drawn_images
from afield.exporters.onnx import to_onnx
from afield.inference.backends.onnx import OnnxClassifier

ROUNDS = 15


def contenders(runs):
    """Each one's name, megabytes, and a function that scores a frame."""
    baseline = afield.create_model("facebook/dinov2-small", 0, False, image_size=224).eval()
    yield "DINOv2-small at 224, PyTorch", None, partial(baseline, torch.randn(1, 3, 224, 224))
    for run in runs:
        model = afield.load(run, device="cpu")
        images = drawn_images(4, *height_width(model.preprocessing.size))
        forms = [("PyTorch", model.path.stat().st_size, model)]
        for name, int8 in (("ONNX", False), ("int8", True)):
            content = to_onnx(model, int8, images, model.model_id)
            forms.append((name, len(content), OnnxClassifier(content)))
        for name, size, form in forms:
            yield f"{run}, {name}", size / 1e6, lambda f=form, x=images[:1]: next(f.score(x))


def seconds(function):
    began = time.process_time()
    with torch.no_grad():
        function()
    return time.process_time() - began


if __name__ == "__main__":
    names, sizes, functions = zip(*contenders(sys.argv[1:]), strict=True)
    rounds = [[min(seconds(each), seconds(each)) for each in functions] for _ in range(ROUNDS)]
    times = [min(each) for each in zip(*rounds, strict=True)]
    print("| Model | MB | ms | Speed |\n|---|--:|--:|--:|")
    for name, size, own in zip(names, sizes, times, strict=True):
        megabytes = f"{size:.0f}" if size else ""
        print(f"| {name} | {megabytes} | {1000 * own:.1f} | {times[0] / own:.1f} |")
