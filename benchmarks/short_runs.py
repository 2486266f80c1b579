"""Compare settings in short runs, with differences paired by seed.

    python benchmarks/short_runs.py PACS sketch --set image_size=140 stylize=none stylize=atfs

Each row is a text of settings, and the first is the baseline. These are `afield.train`'s runs, but
they save no model, and score a fixed sample of the held-out domain in the precision of training.
Results are added to a file, so the same command goes on where it stopped.
"""

import argparse
import json
import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from afield.inference.scoring import predict_split
from afield.metrics.intervals import mean_interval
from afield.metrics.predictions import accuracy, balanced_accuracy
from afield.runs.choose import choose
from afield.runs.fit import fit
from afield.runs.inputs import RunInputs
from afield.runs.prepare import prepare, start_runtime
from afield.runs.settings import resolve_settings


def run(data, holdout, assignments, seed, images):
    settings = resolve_settings({"holdout": holdout, "seed": seed}, assignments=assignments)
    with start_runtime(settings.train, progress=False) as runtime:
        inputs = RunInputs.open(data, settings.data)
        prepared, _ = choose(prepare(inputs, settings, runtime))
        fitted = fit(prepared)
        (part,) = prepared.split.test.values()
        sample = {holdout: np.sort(np.random.default_rng(0).permutation(part)[:images])}
        found = predict_split(fitted.method, prepared.loader, sample, "Scoring")[holdout]
    return {
        "accuracy": accuracy(found),
        "balanced": balanced_accuracy(found),
        "validation_accuracy": fitted.validation.accuracy,
    }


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
