"""The speed of a run's model in each runtime, on one thread, beside a bare matrix product.

python benchmarks/runtimes.py RUN [--inductor] [--openvino]

The runtimes take turns, and are timed by CPU time, so that a busy machine slows them all alike.
OpenVINO is no dependency of afield: pip install openvino.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import sys
import time
from statistics import median

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import afield
from afield.exporters.agreement import drawn_images
from afield.exporters.onnx import to_onnx
from afield.inference.backends.onnx import OnnxClassifier
from afield.inference.extract import to_input

ROUNDS = 5


def logits_of(model):
    return lambda pixels: np.array([each.logits for each in model.score(pixels)])


def in_torch(module, model):
    spec = model.module.backbone.spec
    return lambda pixels: module(to_input(pixels, spec, model.device)).numpy()


def in_inductor(model):
    torch._inductor.config.freezing = True
    return in_torch(torch.compile(model.module, dynamic=False), model)


def in_openvino(content):
    import openvino

    core = openvino.Core()
    network = core.read_model(content)
    network.add_outputs("logits")
    how = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(network, "CPU", how)
    return lambda pixels: np.concatenate([compiled(each[None])["logits"] for each in pixels])


def seconds(function, *arguments):
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


@torch.no_grad()
def main(run, *flags):
    model = afield.load(run, device="cpu")
    size = model.preprocessing.size
    pixels = drawn_images(model.scoring_order(0)[1], size, size)
    exact, small = to_onnx(model), to_onnx(model, int8=True, images=pixels[:2])
    runtimes = {
        "PyTorch, eager": logits_of(model),
        "onnxruntime, float32": logits_of(OnnxClassifier(exact)),
        "onnxruntime, int8": logits_of(OnnxClassifier(small)),
    }
    if "--inductor" in flags:
        runtimes["PyTorch, Inductor"] = in_inductor(model)
    if "--openvino" in flags:
        runtimes["OpenVINO, float32"] = in_openvino(exact)
    logits = {name: runtime(pixels) for name, runtime in runtimes.items()}

    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        in_torch(model.module, model)(pixels[:1])
    left, right = torch.randn(2048, 384), torch.randn(384, 1536)
    repeats = round(len(pixels) * counter.get_total_flops() / (2 * left.numel() * 1536)) or 1
    out = left @ right
    runtimes["as many operations in one product"] = lambda _: [
        torch.mm(left, right, out=out) for _ in range(repeats)
    ]
    rounds = [{name: seconds(f, pixels) for name, f in runtimes.items()} for _ in range(ROUNDS)]

    print(f"{size} pixels; files of {len(exact) / 1e6:.1f} and {len(small) / 1e6:.1f} MB.")
    print("| Runtime | ms an image | Speed (range) | Largest change of a logit |")
    print("|---|--:|--:|--:|")
    for name in runtimes:
        each = 1000 * median(times[name] for times in rounds) / len(pixels)
        speeds = [times["PyTorch, eager"] / times[name] for times in rounds]
        speed = f"{median(speeds):.2f} ({min(speeds):.2f} to {max(speeds):.2f})"
        change = (
            f"{abs(logits[name] - logits['PyTorch, eager']).max():.0e}" if name in logits else ""
        )
        print(f"| {name} | {each:.0f} | {speed} | {change} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
