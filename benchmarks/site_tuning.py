"""Tuning the backbone at a site against refitting the head alone, by the number of labels a class.

    python benchmarks/site_tuning.py RUN... [--rare] [--device cuda] [--results site_tuning.jsonl]

A third of each held-out domain is scored, and the labels are drawn from the rest. A count that the
domain's largest class cannot supply is left out. Results are added to a file, so several processes
can each take some runs, and the command with no RUN prints the tables. With `--rare`, each class in
turn is a tenth of the site and of its 100 labels.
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
from afield.adaptation.update import update
from afield.inference.features import extract_features
from afield.targets import Target

LABELS = (5, 10, 20, 50, 100)
SKEWED_LABELS, RARE_LABELS = 100, 10


def even_sites(pools, counts):
    """The labelled and the other rows of each class, with as many labels of each as it has."""
    for count in (count for count in counts if count <= max(map(len, pools))):
        yield {"labels": count}, [(rows[:count], rows[count:]) for rows in pools]


def skewed_sites(pools):
    """The same, with each class in turn a tenth of the site and of its labels."""
    count = (SKEWED_LABELS - RARE_LABELS) // (len(pools) - 1)
    for rare, own in enumerate(pools):
        parts = [(rows[:count], rows[count:]) for rows in pools]
        others = sum(len(rest) for _, rest in parts) - len(parts[rare][1])
        kept = RARE_LABELS + others * RARE_LABELS // (SKEWED_LABELS - RARE_LABELS)
        parts[rare] = own[:RARE_LABELS], own[RARE_LABELS:kept]
        yield {"rare": rare}, parts


def compare(model, labelled, others, test):
    """Each class's recall on `test`, by the way of adapting."""
    strata = stratify(np.vstack([labelled.logits, others.logits]))
    design = {"current": labelled.logits, "strata": strata, "groups": np.arange(len(strata))}
    source, features = Source.of(model), np.vstack([labelled.features, others.features])
    alone = update(source, features, np.arange(len(labelled)), labelled.labels, **design)
    found = try_tuning(model, source, labelled, others, design, progress=False)
    moved = extract_features(found.model, test, cached=False, progress=False).features
    logits = {
        "not adapted": test.logits,
        "head alone": alone.head(test.features),
        "tuned": found.update.head(moved),
    }
    logits["the better on held-out labels"] = logits["tuned" if found.gain > 0 else "head alone"]
    return {
        "estimates": [found.head_alone.after.value, found.update.after.value],
        "recalls": {k: list(Target().recalls(x, test.labels).values()) for k, x in logits.items()},
    }


def measure(run, options):
    model, rng = afield.load(run, device=options.device), np.random.default_rng(options.seed)
    name = run.parent.name if run.name == "run" else run.name
    for domain, table in held_out_table(model).by_domain().items():
        members = [rng.permutation(np.flatnonzero(table.labels == c)) for c in set(table.labels)]
        test = table.take(np.concatenate([rows[: len(rows) // 3] for rows in members]))
        pools = [rows[len(rows) // 3 :] for rows in members]
        sites = skewed_sites(pools) if options.rare else even_sites(pools, options.labels)
        for about, parts in sites:
            labelled, others = (table.take(np.concatenate(x)) for x in zip(*parts, strict=True))
            yield {"run": name, "domain": domain} | about | compare(model, labelled, others, test)


def print_curve(lines):
    names = list(lines[0]["recalls"])
    print("| labels a class | folds |", " | ".join(names), "| tuned − head alone |")
    print("|--:" * (len(names) + 3) + "|")
    for count in sorted({line["labels"] for line in lines}):
        by_run = {}
        for line in (line for line in lines if line["labels"] == count):
            by_run.setdefault(line["run"], []).append(np.mean([*line["recalls"].values()], axis=1))
        scores = 100 * np.array([np.mean(rows, axis=0) for rows in by_run.values()])
        gains, means = scores[:, 2] - scores[:, 1], (f"{x:.1f}" for x in scores.mean(axis=0))
        print(f"| {count} | {len(gains)} |", *(f"{x} |" for x in means), end=" ")
        print(f"{gains.mean():+.1f} ± {sem(gains):.1f} |")


def print_rare(lines):
    print(f"| {len(lines)} trials | gain | rare class's recall | fell over 10 |\n|---|--:|--:|--:|")
    for name in list(lines[0]["recalls"])[1:]:
        changes = [np.subtract(x["recalls"][name], x["recalls"]["not adapted"]) for x in lines]
        gains = 100 * np.array([change.mean() for change in changes])
        rare = 100 * np.array([x[line["rare"]] for x, line in zip(changes, lines, strict=True)])
        print(f"| {name} | {gains.mean():+.1f} | {rare.mean():+.1f} | {np.sum(rare < -10)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--labels", nargs="+", type=int, default=LABELS)
    parser.add_argument("--rare", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=Path("site_tuning.jsonl"))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for run in options.runs:
        for line in measure(run, options):
            with options.results.open("a") as file:
                file.write(json.dumps(line) + "\n")
    stored = [json.loads(line) for line in options.results.read_text().splitlines()]
    for key, print_table in {"labels": print_curve, "rare": print_rare}.items():
        if lines := [line for line in stored if key in line]:
            print_table(lines)
