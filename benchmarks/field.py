"""Score recipes on a suite of real shifts, with differences paired by fold and seed.

    python benchmarks/field.py FOLDER edition=2 recipe=default recipe=quick --set image_size=112

FOLDER holds set/domain/class/image. Each row is a text of settings, and the first is the baseline.
A row `plain=NAME` is a plain timm fine-tuning of NAME that gets the baseline's time on each fold.
The field score is the balanced accuracy on the held-out domains, averaged within a set and then
over the sets. Results are added to a file, so the same command goes on where it stopped.
"""

import argparse
import json
import logging
import os
import time
import tomllib
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from scipy import stats

import afield


def folds_of(options):
    """Each fold's set and held-out domains. A set that the plan lacks holds out each in turn."""
    plan = {} if options.every_domain else tomllib.loads(options.plan.read_text())
    for folder in sorted(options.folder.glob("*/")):
        if not options.sets or folder.name in options.sets:
            in_turn = [[domain.name] for domain in sorted(folder.glob("*/"))]
            for holdout in [plan[folder.name]] if folder.name in plan else in_turn:
                yield folder.name, holdout


def run_afield(data, holdout, settings, seed, keep):
    with TemporaryDirectory() as scratch:
        name = "-".join([data.name, *holdout, str(seed)])
        home = keep / "+".join(settings) / name if keep else Path(scratch)
        os.environ["AFIELD_HOME"] = str(home)  # Features cached by one row would speed up the next.
        flags = {"seed": seed, "set": settings, "overwrite": True, "progress": False}
        run = afield.train(data, holdout, home / "run", **flags)
    kept = ("validation_accuracy", "kept_share", "steps", "image_size", "choices")
    return {
        "balanced": run.summary["holdout_balanced_accuracy"],
        **{key: run.summary.get(key) for key in kept},
    }


def result_of(options, row, name, holdout, seed):
    """The stored line of one run, which is made first if need be."""
    key = [name, holdout, f"{options.set} {row}".split(), seed]
    stored = options.results.read_text().splitlines() if options.results.exists() else []
    if line := next((line for line in map(json.loads, stored) if line["run"] == key), None):
        return line
    if row.startswith("plain="):
        from plain_timm import fine_tune

        seconds = result_of(options, options.rows[0], name, holdout, seed)["cpu_seconds"]
        began = time.process_time()
        figures = fine_tune(options.folder / name, holdout, seconds, seed, key[2])
    else:
        began = time.process_time()
        figures = run_afield(options.folder / name, holdout, key[2], seed, options.keep)
    line = {"run": key, **figures, "cpu_seconds": round(time.process_time() - began, 1)}
    with options.results.open("a") as file:
        file.write(json.dumps(line) + "\n")
    return line


def set_scores(lines):
    by_set = {}
    for line in lines:
        by_set.setdefault(line["run"][0], []).extend(line["balanced"].values())
    return {name: 100 * fmean(values) for name, values in by_set.items()}


def table(results):
    """Markdown. The interval is over the sets, since the question is how a next set would do."""
    scores = {row: set_scores(lines) for row, lines in results.items()}
    (first, baseline), *_ = scores.items()
    seconds = {row: sum(line["cpu_seconds"] for line in lines) for row, lines in results.items()}
    yield ["", *baseline, "field score", "difference (95%)", "CPU time"]
    yield ["---", *["--:"] * (len(baseline) + 3)]
    for row, own in scores.items():
        gains = [own[name] - baseline[name] for name in baseline]
        difference = "" if row == first else f"{fmean(gains):+.1f}"
        if difference and len(gains) > 1:
            difference += f" ± {stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains):.1f}"
        figures = [f"{value:.1f}" for value in (*own.values(), fmean(own.values()))]
        yield [f"`{row}`", *figures, difference, f"{seconds[row] / seconds[first]:.2f}"]


def main(options):
    results = {row: [] for row in options.rows}
    for seed in range(options.seeds):
        for name, holdout in folds_of(options):
            for row in options.rows:
                results[row].append(result_of(options, row, name, holdout, seed))
    for cells in table(results):
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--set", default="", help="settings for every row")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--sets", nargs="+", help="only these sets")
    parser.add_argument("--plan", type=Path, default=Path(__file__).with_name("field.toml"))
    parser.add_argument("--every-domain", action="store_true", help="hold out each in turn")
    parser.add_argument("--results", type=Path, default=Path("field.jsonl"))
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs")
    logging.disable(logging.WARNING)
    main(parser.parse_args())
