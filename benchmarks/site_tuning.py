"""Tuning the backbone at a site against refitting the head alone, by the number of labels a class.

    python benchmarks/site_tuning.py RUN... [--device cuda] [--results site_tuning.jsonl]

A third of each held-out domain is scored, and the labels are drawn from the rest. A count that the
domain's largest class cannot supply is left out. Results are added to a file, so several processes
can each take some runs, and the command with no RUN prints the table.
"""

import argparse
import json
import logging
from pathlib import Path

import numpy as np
from new_site import held_out_table
from scipy.stats import sem

import afield
from afield.adaptation.sampling import stratify
from afield.adaptation.source import Source
from afield.adaptation.tuning import try_tuning
from afield.inference.features import extract_features
from afield.targets import Target

LABELS = (5, 10, 20, 50, 100)


def measure(run, device, counts, seed):
    model, rng = afield.load(run, device=device), np.random.default_rng(seed)
    source = Source.of(model)
    for domain, table in held_out_table(model).by_domain().items():
        members = [rng.permutation(np.flatnonzero(table.labels == c)) for c in set(table.labels)]
        test = table.take(np.concatenate([rows[: len(rows) // 3] for rows in members]))
        pools = [rows[len(rows) // 3 :] for rows in members]
        for count in (count for count in counts if count <= max(map(len, pools))):
            labelled = table.take(np.concatenate([rows[:count] for rows in pools]))
            others = table.take(np.concatenate([rows[count:] for rows in pools]))
            strata = stratify(np.vstack([labelled.logits, others.logits]))
            design = {
                "current": labelled.logits,
                "strata": strata,
                "groups": np.arange(len(strata)),
            }
            found = try_tuning(model, source, labelled, others, design, progress=False)
            moved = extract_features(found.model, test, cached=False, progress=False).features
            logits = {
                "not adapted": test.logits,
                "head alone": found.head_alone.head(test.features),
                "tuned": found.update.head(moved),
            }
            logits["the better on held-out labels"] = logits[
                "tuned" if found.gain > 0 else "head alone"
            ]
            yield {
                "run": run.parent.name if run.name == "run" else run.name,
                "domain": domain,
                "labels": count,
                "total": len(labelled),
                "estimates": [found.head_alone.after.value, found.update.after.value],
                "scores": {
                    k: Target().balanced_accuracy(x, test.labels) for k, x in logits.items()
                },
            }


def print_table(lines):
    names = list(lines[0]["scores"])
    print("| labels a class | folds |", " | ".join(names), "| tuned − head alone |")
    print("|--:" * (len(names) + 3) + "|")
    for count in sorted({line["labels"] for line in lines}):
        by_run = {}
        for line in (line for line in lines if line["labels"] == count):
            by_run.setdefault(line["run"], []).append(list(line["scores"].values()))
        scores = 100 * np.array([np.mean(rows, axis=0) for rows in by_run.values()])
        gains, means = scores[:, 2] - scores[:, 1], (f"{x:.1f}" for x in scores.mean(axis=0))
        print(f"| {count} | {len(gains)} |", *(f"{x} |" for x in means), end=" ")
        print(f"{gains.mean():+.1f} ± {sem(gains):.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--labels", nargs="+", type=int, default=LABELS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=Path("site_tuning.jsonl"))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for run in options.runs:
        for line in measure(run, options.device, options.labels, options.seed):
            with options.results.open("a") as file:
                file.write(json.dumps(line) + "\n")
    print_table([json.loads(line) for line in options.results.read_text().splitlines()])
