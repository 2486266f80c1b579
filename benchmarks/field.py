"""Score recipes on a suite of real shifts, with differences paired by fold and seed.

    python benchmarks/field.py FOLDER recipe=default recipe=quick steps=0 --jobs 2

FOLDER holds set/domain/class/image. Each row is a text of settings, and the first is the baseline.
A row `plain=NAME` is a plain timm fine-tuning of NAME that gets the baseline's time on each fold.
Each set is run forward, as field.toml holds out, and in reverse, with sources and held-out domains
swapped. The field score is the mean balanced accuracy over these folds. Choose on one direction and
confirm on the other. Results are added to a file, so the same command goes on where it stopped.
"""

import argparse
import json
import logging
import multiprocessing
import os
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
from scipy import stats

import afield


def folds_of(options):
    """Each fold's set and held-out domains: forward, then in reverse."""
    for name, holdout in tomllib.loads(options.plan.read_text()).items():
        if not options.sets or name in options.sets:
            domains = sorted(each.name for each in (options.folder / name).glob("*/"))
            yield name, holdout
            yield name, [domain for domain in domains if domain not in holdout]


def run_afield(data, holdout, settings, seed, keep):
    with TemporaryDirectory() as scratch:
        name = "-".join([data.name, *holdout, str(seed)])
        home = keep / "+".join(settings) / name if keep else Path(scratch)
        os.environ["AFIELD_HOME"] = str(home)  # Features cached by one row would speed up the next.
        flags = {"seed": seed, "set": settings, "overwrite": True, "progress": False}
        run = afield.train(data, holdout, home / "run", **flags)
    kept = ("validation_accuracy", "steps", "image_size", "choices")
    return {
        "balanced": run.summary["holdout_balanced_accuracy"],
        **{key: run.summary.get(key) for key in kept},
    }


def result_of(options, row, seed, fold):
    """The stored line of one run, which is made first if need be."""
    logging.disable(logging.WARNING)
    name, holdout = fold
    key = [name, holdout, f"{options.set} {row}".split(), seed]
    stored = options.results.read_text().splitlines() if options.results.exists() else []
    if line := next((line for line in map(json.loads, stored) if line["run"] == key), None):
        return line
    if row.startswith("plain="):
        from plain_timm import fine_tune

        seconds = result_of(options, options.rows[0], seed, fold)["cpu_seconds"]
        began = time.process_time()
        figures = fine_tune(options.folder / name, holdout, seconds, seed, key[2])
    else:
        began = time.process_time()
        figures = run_afield(options.folder / name, holdout, key[2], seed, options.keep)
    line = {"run": key, **figures, "cpu_seconds": round(time.process_time() - began, 1)}
    with options.results.open("a") as file:
        file.write(json.dumps(line) + "\n")
    return line


def table(results, sets):
    """Markdown. The standard error is over the sets, since a next set is what matters."""
    scores = {  # Seed × set × direction.
        row: np.reshape([100 * fmean(x["balanced"].values()) for x in lines], (-1, len(sets), 2))
        for row, lines in results.items()
    }
    (first, baseline), *_ = scores.items()
    seconds = {row: sum(line["cpu_seconds"] for line in lines) for row, lines in results.items()}
    yield ["", *sets, "forward", "reverse", "field score", "difference", "CPU time"]
    yield ["---", *["--:"] * (len(sets) + 5)]
    for row, own in scores.items():
        gains = (own - baseline).mean(axis=(0, 2))
        difference = "" if row == first else f"{gains.mean():+.1f} ± {stats.sem(gains):.1f}"
        figures = [f"{x:.1f}" for x in (*own.mean(axis=(0, 2)), *own.mean(axis=(0, 1)), own.mean())]
        yield [f"`{row}`", *figures, difference, f"{seconds[row] / seconds[first]:.2f}"]


def main(options):
    folds = list(folds_of(options))
    runs = list(zip(*product(range(options.seeds), folds), strict=True))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        started = {}
        for row in options.rows:
            if row.startswith("plain="):  # It needs the baseline's times.
                started[options.rows[0]] = list(started[options.rows[0]])
            started[row] = pool.map(partial(result_of, options, row), *runs)
        results = {row: list(lines) for row, lines in started.items()}
    for cells in table(results, [name for name, _ in folds[::2]]):
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--set", default="", help="settings for every row")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--sets", nargs="+", help="only these sets")
    parser.add_argument("--plan", type=Path, default=Path(__file__).with_name("field.toml"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--results", type=Path, default=Path("field.jsonl"))
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs")
    main(parser.parse_args())
