"""Train with and without tiles on 12-megapixel mosaics of real patches, and print the AUROC.

    python benchmarks/large_images.py FOLDER/cracks WORK

FOLDER/cracks holds surface/{intact,crack}/image. A mosaic is made of one surface's intact patches,
each mirrored and turned at random, and half of the mosaics have one to three crack patches as well.
Half of a surface's patches go to the training mosaics and half to the test ones. The patches start
at a random offset, so tiles do not line up with them. WORK keeps the mosaics and the runs.
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
from PIL import Image

import afield
from afield.views.outcomes import with_interval

WIDTH, HEIGHT, PATCH = 4096, 3072, 256


def mosaic(intact, cracks, count, aligned, rng):
    """The image, and the boxes of its `count` crack patches, which lie wholly inside it."""
    left, top = (0, 0) if aligned else -rng.integers(PATCH, size=2)
    corners = [(x, y) for y in range(top, HEIGHT, PATCH) for x in range(left, WIDTH, PATCH)]
    whole = [(x, y) for x, y in corners if 0 <= x <= WIDTH - PATCH and 0 <= y <= HEIGHT - PATCH]
    cracked = [whole[place] for place in rng.choice(len(whole), count, replace=False)]
    image = Image.new("RGB", (WIDTH, HEIGHT))
    for corner in corners:
        pool, turn = cracks if corner in cracked else intact, 7 if aligned else rng.integers(8)
        patch = pool[rng.integers(len(pool))]
        image.paste(patch if turn == 7 else patch.transpose(Image.Transpose(turn)), corner)
    return image, [(x, y, x + PATCH, y + PATCH) for x, y in cracked]


def halves(folder, rng):
    paths = rng.permutation(sorted(folder.iterdir()))
    patches = [afield.read_image(path).resize((PATCH, PATCH)) for path in paths]
    return {"train": patches[::2], "test": patches[1::2]}


def build(patches, out, count, aligned, seed):
    """`count` mosaics for each surface, part and class. boxes.csv says where the cracks are."""
    rng, rows = np.random.default_rng(seed), []
    for surface in sorted(patches.glob("*/")):
        intact, cracks = (halves(surface / name, rng) for name in ("intact", "crack"))
        for part, label, number in np.ndindex(2, 2, count):
            half, name = ("train", "test")[part], ("intact", "crack")[label]
            path = out / "mosaics" / half / name / f"{surface.name}{'abcdefghijklmnop'[number]}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            cracked = label * rng.integers(1, 4)
            image, boxes = mosaic(intact[half], cracks[half], cracked, aligned, rng)
            image.save(path, quality=90, subsampling=0)
            rows += [(path.relative_to(out), *box) for box in boxes]
    with (out / "boxes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patches", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--count", type=int, default=6, choices=range(1, 17))
    parser.add_argument("--aligned", action="store_true", help="each tile is one patch, unturned")
    parser.add_argument("--tile", type=int, default=PATCH)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not (options.work / "boxes.csv").exists():
        build(options.patches, options.work, options.count, options.aligned, options.seed)
    print("| model | AUROC | accuracy | CPU seconds |")
    for name, how in {
        "whole": {"steps": 0, "set": {"tiles.budget": 0}},
        "tiles": {"tile": options.tile},
    }.items():
        began, data, out = time.process_time(), options.work / "mosaics", options.work / name
        afield.train(data / "train", out=out, image_size=options.image_size, **how)
        found = afield.evaluate(out, data / "test", out=options.work / f"{name}-test")
        ((domain, accuracy),) = found.accuracy.items()
        auroc = found.auroc[domain], found.interval[domain]["auroc"]
        seconds = time.process_time() - began
        print(f"| {name} | {with_interval(*auroc)} | {accuracy:.1%} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
