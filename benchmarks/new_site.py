"""`assess` and `adapt` on the held-out domains of finished runs, as Markdown tables.

    python benchmarks/new_site.py RUN... --store TABLES     compute each run's features, once
    python benchmarks/new_site.py TABLES/*.npz [--draws N] [--only gains rare estimates shift]

For `gains` and `rare`, a held-out domain is cut into halves. One is the site, and supplies the
labels; the other is scored. A skewed site keeps all but one class of its half, and so few of that
one that it is 10% or 2% of the images. A result that `adapt` would refuse counts as no change.
For `estimates`, the site is the whole domain, and the truth is that of its unlabelled images.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

import afield
from afield.adaptation.refit import recentre, refit_to_prior
from afield.adaptation.sampling import NOT_ASKED, draw, stratify
from afield.adaptation.source import Source
from afield.adaptation.update import update
from afield.heads import Head
from afield.inference.features import extract_features
from afield.inference.image_set import ImageSet
from afield.inference.novelty import FeatureStatistics
from afield.inference.shift_test import compare_batch
from afield.targets import Target

LABELS, RARE = (1, 2, 5, 10, 20, 50), (0.1, 0.02)
TOTALS, BATCHES = (30, 60, 120), (5, 10, 30, 100)


def held_out_table(model):
    data = json.loads((model.path.parent / "config.json").read_text())["data"]
    images = ImageSet.labelled(model, data["absolute_location"], domain=data["holdout"])
    return extract_features(model, images, progress=False)


def store(run, folder):
    model = afield.load(run)
    table, reference = held_out_table(model), model.metadata.reference.to_arrays()
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        folder / (run.parent.name if run.name == "run" else run.name),
        **vars(model.head),
        **{f"reference.{name}": array for name, array in reference.items()},
        features=table.features.astype(np.float16),
        labels=table.labels,
        domains=table.domains,
    )


def read(file):
    """The source, and the features and labels of each held-out domain."""
    stored = dict(np.load(file))
    reference = {name.removeprefix("reference."): array for name, array in stored.items()}
    head = Head(stored["weight"].astype(float), stored["bias"].astype(float))
    features, labels, domains = (
        stored["features"].astype(float),
        stored["labels"],
        stored["domains"],
    )
    parts = [(features[domains == each], labels[domains == each]) for each in np.unique(domains)]
    return Source(head, FeatureStatistics.from_arrays(reference)), parts


def recalls(head, features, labels):
    return 100 * np.array(list(Target().recalls(head(features), labels).values()))


def halves(labels, rng):
    order = rng.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    return order[::2], order[1::2]


def skewed(rows, labels, rare, fraction):
    common, own = rows[labels[rows] != rare], rows[labels[rows] == rare]
    return np.append(common, own[: max(1, round(len(common) * fraction / (1 - fraction)))])


def updated(source, features, labels, count, rng, of_each=False):
    """The update, and its rows: `count` in all as `assess` draws them, or as many of each class."""
    strata, alone = stratify(source.head(features)), np.arange(len(labels))
    rows = draw(strata, alone, np.full(len(labels), NOT_ASKED), count, "fit", rng)
    if of_each:
        rows = np.concatenate([rng.permutation(alone[labels == c])[:count] for c in set(labels)])
    how = {"current": source.head, "strata": strata, "groups": alone}
    fair = np.full(len(rows), not of_each)
    return update(source, features, rows, labels[rows], **how, fair=fair), rows


def adapted_heads(source, features, labels, rng, of_each=False):
    classes = len(source.head.bias)
    if not of_each:
        yield "no labels", recentre(source, features)
        prior = np.bincount(labels) / len(labels)
        yield "no labels, `--mix` stated", refit_to_prior(source, features, prior)
    for count in LABELS:
        found, _ = updated(
            source, features, labels, count * (1 if of_each else classes), rng, of_each
        )
        name = f"{count} of each class" if of_each else f"{count} × classes, drawn"
        yield name, source.head if found.refused else found.head


def gains(source, features, labels, trial, rng):
    site, test = halves(labels, rng)
    before = recalls(source.head, features[test], labels[test]).mean()
    yield "not adapted", "balanced accuracy", before
    for of_each in (False, True):
        for name, head in adapted_heads(source, features[site], labels[site], rng, of_each):
            after = recalls(head, features[test], labels[test]).mean()
            yield name, "balanced accuracy", after
            yield name, "gain", after - before
            yield name, "lost over 5, %", 100 * (after < before - 5)
            yield name, "refused, %", 100 * (head is source.head)


def rare(source, features, labels, trial, rng):
    (site, test), label = halves(labels, rng), trial % len(source.head.bias)
    before = recalls(source.head, features[test], labels[test])
    for fraction in RARE:
        rows = skewed(site, labels, label, fraction)
        for name, head in adapted_heads(source, features[rows], labels[rows], rng):
            change = recalls(head, features[test], labels[test]) - before
            yield name, f"{fraction:.0%}: gain", change.mean()
            yield name, "its recall" + " " * RARE.index(fraction), change[label]
            yield name, "fell over 10, %" + " " * RARE.index(fraction), 100 * (change[label] < -10)


def estimates(source, features, labels, trial, rng):
    order = rng.permutation(len(labels))
    sites = {"even": order, "10%": skewed(order, labels, trial % len(source.head.bias), 0.1)}
    for kind, site in sites.items():
        for count in (count for count in TOTALS if count == TOTALS[0] or 2 * count <= len(site)):
            found, rows = updated(source, features[site], labels[site], count, rng)
            rest, name = np.delete(site, rows), f"{kind}, {count} labels"
            before, after = (
                recalls(head, features[rest], labels[rest]).mean() / 100
                for head in (source.head, found.head)
            )
            yield name, "cannot tell, %", 100 * (not found.measured)
            for key, truth in {"before": before, "after": after, "gain": after - before}.items():
                if (estimate := getattr(found, key)) and found.measured:
                    yield name, f"{key} covered, %", 100 * (estimate.low <= truth <= estimate.high)
                    yield name, f"{key} width", 100 * (estimate.high - estimate.low)
            yield name, "`use` or `keep`, %", 100 * (found.advice != "label more")
            regret = {"use": before - after, "keep": after - before}.get(found.advice, 0)
            yield name, "wrong by over 5, %", 100 * (regret > 0.05)


def shift(source, features, labels, trial, rng):
    for size in BATCHES:
        test = compare_batch(rng.permutation(features)[:size], source.reference, 1)
        yield f"{size} images", "called shifted, %", 100 * (test.verdict == "shifted")


def print_table(measure, files, draws):
    """Means over the folds. A fold with several held-out domains takes them in turn."""
    cells, rng = defaultdict(lambda: defaultdict(list)), np.random.default_rng(0)
    for source, domains in map(read, files):
        for trial in range(draws):
            domain = domains[trial // 2 % len(domains)]
            for row, column, value in measure(source, *domain, trial, rng):
                cells[row][column].append(value)
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    print(f"\n| {measure.__name__} |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for name, row in cells.items():
        figures = (f"{np.mean(row[column]):.1f}" if row[column] else "" for column in columns)
        print(f"| {name} |", " | ".join(figures), "|", flush=True)


if __name__ == "__main__":
    measures = {each.__name__: each for each in (gains, rare, estimates, shift)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--store", type=Path, help="a folder for the runs' tables")
    parser.add_argument("--draws", type=int, default=8)
    parser.add_argument("--only", nargs="+", choices=measures, default=measures)
    options = parser.parse_args()
    for path in options.paths if options.store else ():
        store(path, options.store)
    for name in () if options.store else options.only:
        print_table(measures[name], options.paths, options.draws)
