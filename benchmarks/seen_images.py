"""How many altered copies of its images a model's record recognises, and how many other images.

    python benchmarks/seen_images.py FOLDER

Each folder that holds class folders is one set. The record has every other image of it.
"""

import io
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

import afield
from afield.data.similarity.fingerprints import fingerprint
from afield.data.similarity.seen import SeenImages


def jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


CHANGES = {
    "the same pixels": lambda image: image,
    "JPEG, quality 75": lambda image: jpeg(image, 75),
    "JPEG, quality 40": lambda image: jpeg(image, 40),
    "resized to 224 × 224": lambda image: image.resize((224, 224)),
    "halved": lambda image: image.resize((image.width // 2, image.height // 2)),
    "a tenth brighter": lambda image: image.point(lambda level: min(round(1.1 * level), 255)),
}

sets, found, totals = defaultdict(list), defaultdict(Counter), Counter()
for path in sorted(Path(sys.argv[1]).rglob("*")):
    if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
        sets[path.parents[1]].append(path)
for folder, paths in sets.items():
    images = [afield.read_image(path) for path in paths]
    own = np.array([fingerprint(image, path) for image, path in zip(images, paths, strict=True)])
    record, queries = SeenImages().add("training", own[::2]), {"other images": own[1::2]}
    for name, change in CHANGES.items():
        queries[name] = np.array([fingerprint(change(image)) for image in images[::10]])
    for name, fingerprints in queries.items():
        seen = record.find(fingerprints).mask()
        totals[name] += len(seen)
        found[name][folder.name] += int(np.sum(seen if name == "other images" else ~seen))
for name, mistakes in found.items():
    print(f"{name}: {mistakes.total()} mistakes in {totals[name]:,}", dict(+mistakes))
