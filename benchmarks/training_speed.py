"""afield's training loop beside a plain float32 timm loop, each in a process of its own (Linux).

    python benchmarks/training_speed.py [DATA]

DeiT-Small at 224 pixels, 24 images a step, AdamW; afield under the tfs-vit recipe with ATFS. The
plain loop is given its batch, while afield decodes and augments. Without DATA, which needs four
domains, it makes JPEG files of its own. Nothing is downloaded.

On CUDA it also compares the loops at the paper's 96 images a step, and times the paper's whole run.
"""

import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

import afield
from afield.runtime.devices import choose_device, choose_precision
from afield.styles.choice import random_tokens, split_by_score
from afield.styles.layout import ClassTokenProbe
from afield.styles.statistics import Pairing, stylize_tokens
from afield.training.loop import Trainer

DEIT, IMAGES = "deit_small_patch16_224", 24
DEVICE = choose_device("auto")
ON_CPU = DEVICE.type == "cpu"
# An accelerator is waited for only once in a lap, so that the CPU can work ahead of it.
LAPS, LAP = (5, 1) if ON_CPU else (8, 50)
FROM_RANDOM = {"model.pretrained": False}


def now():
    if not ON_CPU:
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds_of(action, laps):
    ends = [([action() for _ in range(LAP)], now())[1] for _ in range(laps + 1)]
    return median(np.diff(ends)) / LAP


def plain_loop(count, backbone=DEIT):
    model = afield.create_model(backbone, 7, pretrained=False).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    images = torch.randn(count, 3, 224, 224, device=DEVICE)
    labels = torch.randint(7, (count,), device=DEVICE)

    def step():
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return seconds_of(step, LAPS), 0


def train(data, out, backbone=DEIT, **options):
    holdout = min(path.name for path in Path(data).glob("[!.]*/"))
    options |= {"recipe": "tfs-vit", "progress": False}
    options["set"] = {"stylize": "atfs"} | options["set"]
    return afield.train(data, holdout, out, backbone=backbone, **options)


def afield_loop(data, settings=None, backbone=DEIT, count=IMAGES):
    """The time from one step's end to the next's, and the share of it that is not the step."""
    starts, ends, laps, take_step = [], [], [], Trainer._step

    def timed_step(trainer, batch):
        starts.append(time.perf_counter())
        take_step(trainer, batch)
        if (batch.step + 1) % LAP == 0:
            laps.append(now())
        ends.append(time.perf_counter())
        if len(laps) > LAPS:
            raise KeyboardInterrupt

    settings = FROM_RANDOM | {"train.eval_first": False, "eval_every": 5000} | (settings or {})
    timed = patch.object(Trainer, "_step", timed_step)
    with TemporaryDirectory() as out, timed, suppress(KeyboardInterrupt):
        train(data, out, backbone, batch_size=count // 3, set=settings)
    whole = median(np.diff(laps)) / LAP
    return whole, median(np.subtract(starts[1:], ends[:-1])) / whole


def with_peak_memory(loop, *arguments):
    """In GiB, on the device that computes."""
    result = loop(*arguments)
    if DEVICE.type == "cuda":
        return *result, torch.cuda.max_memory_allocated() / 2**30
    # Not getrusage's figure, which starts from the parent process's.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return *result, int(peak[1]) / 2**20


def in_own_process(*call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(with_peak_memory, *call).result()


def stylization_seconds(style, dtype):
    """What four stylized blocks add to a step, forward and backward. A CPU takes slices of six."""
    count = 6 if ON_CPU else IMAGES
    tokens = torch.randn(count, 197, 384, device=DEVICE, requires_grad=True)
    heads = torch.randn(count, 6, 197, 64, device=DEVICE, dtype=dtype)
    probe, rng = ClassTokenProbe(None, None, 6), np.random.default_rng(0)
    gradient = torch.ones_like(tokens)

    def one_block():
        if style == "atfs":
            probe.seen = {"queries": heads, "keys": heads}
            chosen = split_by_score(probe.take_scores(tokens), 1, 0.5)[0]
        else:
            chosen = random_tokens(rng, tokens, 0.5)
        mixed = stylize_tokens(tokens, Pairing.draw(rng, count, 0.1, DEVICE), chosen)
        torch.autograd.grad(mixed, tokens, gradient)

    return 4 * IMAGES / count * seconds_of(one_block, 30)


def bytes_kept_for_backward(style):
    model, kept = afield.create_model(DEIT, 7, pretrained=False), {}
    if style:
        afield.stylize(model, layers=4, select=style)
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(torch.randn(2, 3, 224, 224))
    return sum(size for address, size in kept.items() if address not in weights)


def product_rate(dtype):
    rows = 197 * (6 if ON_CPU else IMAGES)
    left, right = (torch.randn(s, device=DEVICE, dtype=dtype) for s in ((rows, 384), (384, 1536)))
    return 2 * rows * 384 * 1536 / seconds_of(lambda: left @ right, 30)


def host_milliseconds(data, camera):
    """The CPU time to make a batch of 96 for `vit_micro`. At 8 pixels, little of it is kernels'."""
    settings = {"augment.camera": camera, "train.device": "cpu", "train.eval_first": False}
    stamps = []

    def instead_of_a_step(trainer, batch):
        trainer.done = 1
        stamps.append(time.thread_time())
        if batch.step == 200:
            raise KeyboardInterrupt

    stepless = patch.object(Trainer, "_step", instead_of_a_step)
    with TemporaryDirectory() as out, stepless, suppress(KeyboardInterrupt):
        train(data, out, "vit_micro", image_size=8, set=settings)
    return 1e3 * median(np.diff(stamps[50:]))


def write_photos(folder, size, each):
    rng = np.random.default_rng(0)
    for domain, label in product("abcd", "xy"):
        (folder / domain / label).mkdir(parents=True)
        for number in range(each):
            grain = rng.integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
            path = folder / domain / label / f"{number}.jpg"
            Image.fromarray(grain).resize(size).save(path, quality=90)
    return folder


def compare(title, plain, *arguments):
    seconds, waiting, memory = in_own_process(afield_loop, *arguments)
    print(
        f"{title}: {plain[0] / seconds:.2f} times as fast, in {memory / plain[2]:.2f} of the "
        f"memory, {waiting:.1%} on data",
        flush=True,
    )
    return seconds


def main(scratch, data=None):
    data = data or write_photos(scratch / "small", (227, 227), 1250)  # As many as PACS has.
    plain = in_own_process(plain_loop, IMAGES)
    print(f"plain loop: {IMAGES / plain[0]:.1f} images/s, {plain[2]:.1f} GiB", flush=True)
    for precision in dict.fromkeys(["float32", choose_precision("auto", DEVICE, True)]):
        seconds = compare(precision, plain, data, {"train.precision": precision})
        dtype = getattr(torch, precision)
        rate = 3 * 2 * 4.6e9 * IMAGES / seconds  # DeiT-Small has 4.6e9 multiply-adds an image.
        print(f"  {rate / product_rate(dtype):.0%} of a bare matrix product's rate")
        for style in ("tfs", "atfs"):
            print(f"  {style}, n = 4: {stylization_seconds(style, dtype) / seconds:.1%} of a step")
    unstylized = bytes_kept_for_backward(None)
    for style in ("tfs", "atfs"):
        print(f"{style}, n = 4: {bytes_kept_for_backward(style) / unstylized - 1:+.2%} activations")

    few = write_photos(scratch / "few", (64, 64), 40)
    for camera in (False, True):
        print(f"a batch of 96, camera={camera}: {host_milliseconds(few, camera):.1f} ms")

    photos = write_photos(scratch / "large", (4000, 3000), 3)
    compare("12-megapixel photos, seen before", plain, photos)
    for backbone in ("t2t_vit_t_14", "restran18"):
        compare(backbone, in_own_process(plain_loop, IMAGES, backbone), data, None, backbone)

    if DEVICE.type == "cuda":
        plain = in_own_process(plain_loop, 96)
        compare("96 images a step", plain, data, None, DEIT, 96)
        run = train(data, scratch / "run", set=FROM_RANDOM)
        print(f"the paper's 5,000 steps, with validation and scoring: {run.seconds:.0f} s")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
