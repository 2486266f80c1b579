"""Compare settings in short runs, with differences paired by seed.

    python benchmarks/short_runs.py PACS sketch --set image_size=140 stylize=none stylize=atfs

Each row is a text of settings, and the first is the baseline. These are `afield.train`'s runs, but
they share their fitted heads, save no model, and score a fixed sample of the held-out domain in the
precision of training. Results are added to a file, so the same command goes on where it stopped.
"""

import argparse
import json
import logging
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import afield
from afield.inference.scoring import answer
from afield.metrics.intervals import mean_interval
from afield.runs.pipeline import Job
from afield.training import loop
from afield.training.averaging import snapshot
from afield.training.head import fit_head

HEADS = {}


class Scored(Exception):
    """Ends a run with its figures."""


def shared_head(method, loader, sources, settings, seed, progress):
    key = repr((loader.spec, {name: hash(part.tobytes()) for name, part in sources.items()}))
    if (key, settings, seed) not in HEADS:
        fit_head(method, loader, sources, settings, seed, progress)
        HEADS[key, settings, seed] = snapshot(method.head.state_dict())
    method.head.load_state_dict(HEADS[key, settings, seed])


def run(data, holdout, settings, seed, images):
    def score(job, trainer, card, split, config, chosen):
        (part,) = split.test.values()
        sample = {holdout: np.sort(np.random.default_rng(0).permutation(part)[:images])}
        found = answer(trainer.method, trainer.loader, sample, trainer.progress, "Scoring")[holdout]
        balanced = fmean(found.right[found.labels == c].mean() for c in np.unique(found.labels))
        raise Scored({"accuracy": found.accuracy, "balanced": balanced, **chosen})

    patches = patch.object(Job, "_conclude", score), patch.object(loop, "fit_head", shared_head)
    with TemporaryDirectory() as out, patches[0], patches[1]:
        try:
            afield.train(data, holdout, out, seed=seed, set=settings, progress=False)
        except Scored as scored:
            return scored.args[0]


def figures(options, row, seed):
    key = [options.data, options.holdout, options.set, row, seed, options.images]
    with suppress(FileNotFoundError):
        for line in map(json.loads, options.results.read_text().splitlines()):
            if line["run"] == key:
                return line
    settings = f"{options.set} {row}".split()
    line = {"run": key, **run(options.data, options.holdout, settings, seed, options.images)}
    with options.results.open("a") as file:
        file.write(json.dumps(line) + "\n")
    return line


def main(options):
    lines = [[figures(options, row, seed) for row in options.rows] for seed in range(options.seeds)]
    for name in ("accuracy", "balanced"):
        table = 100 * np.array([[line[name] for line in of_seed] for of_seed in lines])
        for number, (row, values) in enumerate(zip(options.rows, table.T, strict=True)):
            text = f"{name}, {row}: {values.mean():.1f} {values.round(1).tolist()}"
            if number:
                differences = values - table[:, 0]
                text += f", difference {differences.mean():+.1f}"
                if interval := mean_interval(differences.tolist()):
                    text += f" ± {(interval[1] - interval[0]) / 2:.1f} (95%)"
            print(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("holdout")
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--set", default="", help="settings for every row")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--images", type=int, default=800, help="held-out images to score")
    parser.add_argument("--results", type=Path, default=Path("short-runs.jsonl"))
    logging.disable(logging.WARNING)
    main(parser.parse_args())
