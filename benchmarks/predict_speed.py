"""`predict` on 12-megapixel JPEGs beside a plain timm loop, and the time to a first answer (Linux).

python benchmarks/predict_speed.py RUN PHOTOS

The JPEGs are mosaics of the images in PHOTOS, so that they have a photo's detail. Times are CPU
times on one thread, taken in turns. The timm loop runs the same network, and its DataLoader has
no workers, which on one core is its fastest.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import itertools
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import timm
import torch
from PIL import Image

import afield
from afield.data.readers.unlabelled import list_images
from afield.exporters.onnx import to_onnx

COUNT, ROUNDS, TILE = 8, 3, 224


def write_photos(sources, folder):
    tiles = itertools.cycle(
        afield.read_image(each).resize((TILE, TILE))
        for each, *_ in itertools.islice(list_images(sources), 100)
    )
    folder.mkdir()
    for number in range(COUNT):
        photo = Image.new("RGB", (4000, 3000))
        for corner in itertools.product(range(0, 4000, TILE), range(0, 3000, TILE)):
            photo.paste(next(tiles), corner)
        photo.save(folder / f"{number}.jpg", quality=90)


def timm_loop(model, folder):
    spec = model.module.backbone.spec
    transform = timm.data.create_transform(spec.image_size, mean=spec.mean, std=spec.std)
    dataset = timm.data.create_dataset("", folder, transform=transform)
    with torch.inference_mode():
        return [model.module(x).softmax(1) for x, _ in torch.utils.data.DataLoader(dataset, COUNT)]


def seconds(function):
    began = time.process_time()
    function()
    return time.process_time() - began


def seconds_of_command(*arguments):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    subprocess.run([sys.executable, "-m", "afield", *arguments], capture_output=True, check=True)
    return used() - before


def main(run, sources, folder):
    write_photos(sources, photos := folder / "photos")
    print(f"A JPEG has {(photos / '0.jpg').stat().st_size / 1e6:.1f} MB.")
    model, files = afield.load(run, device="cpu"), {}
    ways = {"timm": lambda: timm_loop(model, photos), "the run": lambda: model.predict(photos)}
    for name in ("float32", "int8"):
        files[name] = folder / f"{name}.onnx"
        files[name].write_bytes(
            to_onnx(model, name == "int8", [model.preprocessing(photos / "0.jpg")])
        )
        ways[f"ONNX, {name}"] = lambda loaded=afield.load(files[name]): loaded.predict(photos)  # noqa: B008
    rounds = [{name: seconds(way) for name, way in ways.items()} for _ in range(ROUNDS)]
    for name in ways:
        each = 1000 * median(times[name] for times in rounds) / COUNT
        speed = median(times["timm"] / times[name] for times in rounds)
        print(f"{name}: {each:.0f} ms an image, {speed:.2f} times timm's speed")
    for name, file in files.items():
        taken = median(seconds_of_command("predict", file, photos / "0.jpg") for _ in range(ROUNDS))
        print(f"afield predict {name}.onnx, on one photo: {taken:.2f} s")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(*sys.argv[1:], Path(scratch))
