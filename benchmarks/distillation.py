"""Score students against their teachers on the field suite.

    python benchmarks/distillation.py FOLDER WORK "" train.steps=0 plain=mobilenetv3_large_100

FOLDER holds set/domain/class/image. For each fold of field.py, a teacher is trained on the sources.
A student gets half of each held-out domain, unlabelled. Both are scored on the other half. A row
is a text of `distill`'s settings, or `plain=NAME`: a plain timm fine-tuning on the sources' labels,
which gets the CPU time of the row before it. The teacher's outputs are cached, so only the first
row's time includes them. Results are kept in WORK, and the same command goes on from them.
"""

import argparse
import json
import logging
import os
import shutil
import time
from pathlib import Path
from statistics import fmean

import numpy as np
from field import folds_of
from scipy import stats

import afield


def prepare(data, holdout, folder, settings):
    """Write `given`, `data` (the sources and the other half) and `teacher` into the folder."""
    for domain in () if (folder / "teacher/summary.json").exists() else data.glob("*/"):
        for source in domain.glob("*/"):
            files = sorted(source.iterdir())
            for place, number in enumerate(np.random.default_rng(0).permutation(len(files))):
                part = "given" if domain.name in holdout and place % 2 else "data"
                (target := folder / part / domain.name / source.name).mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copyfile(files[number], target / files[number].name)
    return afield.train(folder / "data", holdout, folder / "teacher", set=settings, progress=False)


def run_student(folder, holdout, settings):
    began, test = time.process_time(), [folder / "data" / domain for domain in holdout]
    flags = {"test": test, "set": settings, "overwrite": True, "progress": False}
    run = afield.distill(folder / "teacher", folder / "given", folder / "student", **flags)
    seconds = time.process_time() - began
    scores = afield.evaluate(run, folder / "data", domain=holdout, progress=False)
    agreement = run.summary["distilled"]["agreement"]
    return {"balanced": scores.balanced_accuracy, "agreement": agreement, "cpu_seconds": seconds}


def fold_results(options, name, holdout):
    """The teacher's line and each row's, from the fold's file or else made now."""
    folder = options.work / "-".join([name, *holdout])
    os.environ["AFIELD_HOME"], file = str(folder / "home"), folder / "results.json"
    teacher = prepare(options.folder / name, holdout, folder, options.teacher.split())
    stored = json.loads(file.read_text()) if file.exists() else {}
    lines = [{"balanced": teacher.summary["holdout_balanced_accuracy"]}]
    for row in options.rows:
        if (key := " ".join(words := f"{options.set} {row}".split())) not in stored:
            if row.startswith("plain="):
                from plain_timm import fine_tune

                seconds = lines[-1]["cpu_seconds"]
                line = fine_tune(folder / "data", holdout, seconds, 0, words)
                stored[key] = line | {"cpu_seconds": seconds}
            else:
                stored[key] = run_student(folder, holdout, words)
            file.write_text(json.dumps(stored, indent=1))
        lines.append(stored[key])
    return lines


def table(rows, sets, results):
    """Markdown. The difference is from the teacher, with its standard error over the sets."""
    yield ["", *sets, "mean", "difference", "agreement", "CPU seconds"]
    yield ["---", *["--:"] * (len(sets) + 4)]
    by_row = list(zip(*results, strict=True))
    scores = [[100 * fmean(line["balanced"].values()) for line in lines] for lines in by_row]
    scores = np.reshape(scores, (len(by_row), len(sets), -1)).mean(axis=2)
    for row, own, lines in zip(["teacher", *rows], scores, by_row, strict=True):
        gains = own - scores[0]
        difference = "" if row == "teacher" else f"{gains.mean():+.1f} ± {stats.sem(gains):.1f}"
        means = (
            f"{scale * fmean(line[key] for line in lines):.0f}" if key in lines[0] else ""
            for key, scale in (("agreement", 100), ("cpu_seconds", 1))
        )
        yield [row or "default", *(f"{x:.1f}" for x in (*own, own.mean())), difference, *means]


def main(options):
    logging.disable(logging.WARNING)
    folds = list(folds_of(options))[:: 2 if options.forward else 1]
    results = [fold_results(options, *fold) for fold in folds]
    for cells in table(options.rows, list(dict(folds)), results):
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--set", default="", help="settings for every row")
    parser.add_argument("--teacher", default="", help="the teacher's settings")
    parser.add_argument("--sets", nargs="+", help="only these sets")
    parser.add_argument("--forward", action="store_true", help="leave out the reverse folds")
    parser.add_argument("--plan", type=Path, default=Path(__file__).with_name("field.toml"))
    main(parser.parse_args())
