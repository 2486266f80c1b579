"""How many planted copies, wrong labels and shortcuts `afield check --deep` finds.

    python benchmarks/planted_faults.py DATA... [--images 400] [--keep FOLDER]

From each DATA it draws images, adds altered copies of a tenth of them, and gives a twentieth a
wrong label. Shortcuts are planted in one of three random classes of 90 of them.
"""

import argparse
import io
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

import afield
from afield.data.open import open_data
from afield.data.settings import DataSettings
from afield.data.similarity.fingerprints import fingerprints_of, thumbnail
from afield.data.similarity.groups import near_duplicate_pairs
from afield.data.similarity.near_duplicates import aligned_pairs


def resized(image, rng):
    scale = rng.uniform(0.4, 0.8)
    return image.resize([max(round(scale * side), 16) for side in image.size])


def recompressed(image, rng):
    image.save(buffer := io.BytesIO(), "JPEG", quality=int(rng.integers(25, 60)))
    return Image.open(buffer)


def cropped(image, rng):
    left, top, right, bottom = rng.uniform(0, 0.1, 4) * np.tile(image.size, 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def all_three(image, rng):
    return recompressed(resized(cropped(image, rng), rng), rng)


ALTERATIONS = (resized, recompressed, cropped, all_three)


def plant(data, count, folder, seed):
    """The data; the planted pairs with their alterations; and the mislabelled paths."""
    catalogue, rng = open_data(data, DataSettings()), np.random.default_rng(seed)
    drawn = rng.permutation(len(catalogue))[:count]
    paths = [catalogue.name(index) for index in drawn]
    labels = [catalogue.classes[label] for label in catalogue.label_ids[drawn]]
    domains = [catalogue.domain(index) for index in drawn]
    copies, wrong = {}, set()
    for place in range(len(drawn) // 10):
        alter, path = ALTERATIONS[place % len(ALTERATIONS)], str(folder / f"copy{place}.png")
        alter(afield.read_image(catalogue.source(drawn[place])), rng).save(path)
        copies[frozenset((paths[place], path))] = alter.__name__
        paths.append(path)
        labels.append(labels[place])
        domains.append(domains[place])
    for place in range(len(drawn) - len(drawn) // 20, len(drawn)):
        labels[place] = str(
            rng.choice([name for name in catalogue.classes if name != labels[place]])
        )
        wrong.add(paths[place])
    return (paths, labels, domains), copies, wrong


def found_without_features(paths):
    """The pairs that a split keeps together."""
    thumbnails = np.stack([thumbnail(afield.read_image(path)) for path in paths])
    digests = np.arange(1, len(paths) + 1) << 16
    aligned = aligned_pairs(thumbnails, digests)
    pairs = near_duplicate_pairs(fingerprints_of(thumbnails, digests), aligned=aligned)
    return {frozenset((paths[first], paths[second])) for first, second in pairs}


SHORTCUTS = {
    "size": lambda image: image.resize((image.width * 3 // 2 + 300, image.height * 3 // 2 + 300)),
    "brightness": lambda image: ImageEnhance.Brightness(image).enhance(0.35),
    "border": lambda image: ImageOps.expand(ImageOps.crop(image, 6), 6, (20, 60, 200)),
}


def shortcut_cues(paths, rng):
    """With random labels: the cues flagged as they are, and the planted ones that are found."""
    images = [afield.read_image(path).resize((64, 64)) for path in paths[:90]]
    labels = rng.permutation(["a", "b", "c"] * 30)

    def cues(shown):
        options = {"deep": True, "backbone": "vit_micro", "image_size": 16, "progress": False}
        problems = afield.check((shown, labels), **options).problems
        return {problem.cue for problem in problems if problem.kind == "shortcut"}

    found = [
        cue in cues([alter(x) if y == "a" else x for x, y in zip(images, labels, strict=True)])
        for cue, alter in SHORTCUTS.items()
    ]
    return len(cues(images)), sum(found)


def measure(data, count, folder, seed):
    planted, copies, wrong = plant(data, count, folder, seed)
    paths = planted[0]
    report = afield.check(planted, deep=True, page=folder / "check.html", progress=False)
    pairs = {frozenset((p.path, p.other)) for p in report.problems if p.kind == "near_duplicate"}
    suspects = {p.path for p in report.problems if p.kind == "suspect_label"}
    false_cues, found_cues = shortcut_cues(paths, np.random.default_rng(seed))
    missed = Counter(f"missed {name}" for pair, name in copies.items() if pair not in pairs)
    return missed + Counter(
        {
            "images": len(paths),
            "copies": len(copies),
            "copies found": len(pairs & set(copies)),
            "found without features": len(found_without_features(paths) & set(copies)),
            "other pairs": len(pairs - set(copies)),
            "wrong labels": len(wrong),
            "wrong labels found": len(suspects & wrong),
            "other suspects": len(suspects - wrong),
            "shortcuts": len(SHORTCUTS),
            "shortcuts found": found_cues,
            "false shortcuts": false_cues,
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="+")
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the copies and the pages")
    arguments, total = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for data in arguments.data:
            folder = (arguments.keep or Path(scratch)) / Path(data).name
            folder.mkdir(parents=True, exist_ok=True)
            total += (counts := measure(data, arguments.images, folder, arguments.seed))
            print(Path(data).name, dict(counts), flush=True)
    print("all", dict(total))


if __name__ == "__main__":
    main()
