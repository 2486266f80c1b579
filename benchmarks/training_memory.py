"""A whole run's peak memory on as many images as PACS has, and on ten times as many (Linux).

    python benchmarks/training_memory.py

The images and the model are tiny, so that only what grows with the number of images shows.
"""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

FLAGS = ["--holdout", "a", "--backbone", "vit_micro", "--image-size", "16", "--steps", "50"]


def write_images(folder, count):
    rng = np.random.default_rng(0)
    for domain, label in product("abcd", "vwxyz"):
        (folder / domain / label).mkdir(parents=True)
        for number in range(count // 20):
            image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
            image.save(folder / domain / label / f"{number}.bmp")


def peak_mib(count):
    with TemporaryDirectory() as scratch:
        write_images(data := Path(scratch, "data"), count)
        command = [sys.executable, "-m", "afield", "train", data, *FLAGS, "--out", f"{scratch}/run"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return usage.ru_maxrss / 1024


if __name__ == "__main__":
    for count in (10_000, 100_000):
        print(f"{count:,} images: {peak_mib(count):,.0f} MiB", flush=True)
