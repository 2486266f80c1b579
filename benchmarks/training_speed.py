"""afield's training loop beside a plain float32 timm loop, each in a process of its own (Linux).

    python benchmarks/training_speed.py [DATA]

DeiT-Small at 224 pixels, 24 images a step, AdamW; afield under the tfs-vit recipe with ATFS. The
plain loop is given its batch, while afield decodes and augments. Without DATA, which needs four
domains, it makes JPEG files of its own. Nothing is downloaded.
"""

import multiprocessing
import resource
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
import timm
import torch
from PIL import Image

import afield
from afield.styles.choice import split_by_score
from afield.styles.probes import ClassTokenProbe
from afield.styles.statistics import Pairing, stylize_tokens
from afield.training.devices import choose_device, choose_precision
from afield.training.loop import Trainer

DEIT, IMAGES = "deit_small_patch16_224", 24
DEVICE = choose_device("auto")
STEPS = 4 if DEVICE.type == "cpu" else 60


def now():
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds_of(action, repeats):
    ends = [(action(), now())[1] for _ in range(repeats + 1)]
    return median(np.diff(ends))


def plain_loop():
    model = timm.create_model(DEIT, num_classes=7).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    images = torch.randn(IMAGES, 3, 224, 224, device=DEVICE)
    labels = torch.randint(7, (IMAGES,), device=DEVICE)

    def step():
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return seconds_of(step, STEPS), 0


def afield_loop(data, backbone, precision):
    """The time from one step's end to the next's, and the share of it that is not the step."""
    starts, ends, take_step = [], [], Trainer._step

    def timed_step(trainer, batch):
        starts.append(now())
        take_step(trainer, batch)
        ends.append(now())
        if len(ends) > STEPS:
            raise KeyboardInterrupt

    settings = {"model.pretrained": False, "train.precision": precision, "train.eval_first": False}
    options = {"recipe": "tfs-vit", "stylize": "atfs", "batch_size": IMAGES // 3, "set": settings}
    holdout = min(path.name for path in Path(data).glob("[!.]*/"))
    timed = patch.object(Trainer, "_step", timed_step)
    with TemporaryDirectory() as out, timed, suppress(KeyboardInterrupt):
        afield.train(data, holdout, out, backbone=backbone, progress=False, **options)
    whole = median(np.diff(ends))
    return whole, median(np.subtract(starts[1:], ends[:-1])) / whole


def with_peak_memory(loop, *arguments):
    return *loop(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_own_process(*call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(with_peak_memory, *call).result()


def atfs_seconds(dtype):
    """What four blocks of ATFS add to a step, forward and backward, in slices of six."""
    tokens = torch.randn(6, 197, 384, device=DEVICE, requires_grad=True)
    heads, gradient = (
        torch.randn(6, 6, 197, 64, device=DEVICE, dtype=dtype),
        torch.ones_like(tokens),
    )
    probe, rng = ClassTokenProbe(None, None, 6), np.random.default_rng(0)

    def one_block():
        probe.seen = {"queries": heads, "keys": heads}
        chosen = split_by_score(probe.take_scores(tokens), 1, 0.5)[0]
        mixed = stylize_tokens(tokens, Pairing.draw(rng, 6, 0.1, DEVICE), chosen)
        torch.autograd.grad(mixed, tokens, gradient)

    return 4 * IMAGES / 6 * seconds_of(one_block, 30)


def product_rate(dtype):
    left, right = (torch.randn(s, device=DEVICE, dtype=dtype) for s in ((1182, 384), (384, 1536)))
    return 2 * 1182 * 384 * 1536 / seconds_of(lambda: left @ right, 30)


def write_photos(folder, size):
    rng = np.random.default_rng(0)
    for domain, label in product("abcd", "xy"):
        (folder / domain / label).mkdir(parents=True)
        grain = rng.integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
        for number in range(3):
            image = Image.fromarray(np.roll(grain, number, axis=0)).resize(size)
            image.save(folder / domain / label / f"{number}.jpg", quality=90)
    return folder


def main(scratch, data=None):
    data, best = (
        data or write_photos(scratch / "small", (227, 227)),
        choose_precision("auto", DEVICE),
    )
    plain, _, plain_memory = in_own_process(plain_loop)
    print(f"plain loop: {IMAGES / plain:.1f} images/s, {plain_memory:.1f} GiB", flush=True)

    def show(title, *arguments):
        seconds, waiting, memory = in_own_process(afield_loop, *arguments)
        print(
            f"{title}: {plain / seconds:.2f} times as fast, in {memory / plain_memory:.2f} of the "
            f"main memory, {waiting:.1%} waiting for data",
            flush=True,
        )
        return seconds

    for precision in dict.fromkeys(["float32", best]):
        seconds, dtype = show(precision, data, DEIT, precision), getattr(torch, precision)
        rate = 3 * 2 * 4.6e9 * IMAGES / seconds  # DeiT-Small has 4.6e9 multiply-adds an image.
        print(f"  {rate / product_rate(dtype):.0%} of a bare matrix product's rate")
        print(f"  ATFS in four blocks: {atfs_seconds(dtype) / seconds:.1%} of a step")
    show("12-megapixel photos", write_photos(scratch / "large", (4000, 3000)), DEIT, best)
    for backbone in ("t2t_vit_t_14", "restran18"):
        show(backbone, data, backbone, best)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
