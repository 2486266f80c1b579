"""Unknown objects and new classes on the field suite, as Markdown tables.

    python benchmarks/open_set.py FIELD/SET... --store TABLES     compute the features, once
    python benchmarks/open_set.py TABLES/*.npz [--draws N] [--forward] [--only unknown new_class]

Of each set with three classes or more, each class is left out in turn. A head is fitted on the last
domain by name, and the first is the site; `--forward`, on which the constants were chosen, swaps
them. Half of the site supplies the labels and the unlabelled images, and the other half is scored.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from new_site import halves
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import afield
from afield.adaptation.new_classes import extended
from afield.adaptation.refit import refit_labelled
from afield.adaptation.source import Source
from afield.data.open import open_data
from afield.heads import logistic_head
from afield.inference.novelty import FeatureStatistics, Gaussians, unit
from afield.targets import Target

LABELS, NEW_LABELS, PENALTY, WHITEN = (10, 5, 20), 5, 1e-3, 30


def store(data, folder):
    catalogue = open_data(data)
    rows = range(len(catalogue))
    features = afield.embed([catalogue.name(row) for row in rows], image_size=112)
    folder.mkdir(parents=True, exist_ok=True)
    domains = [catalogue.domain(row) for row in rows]
    np.savez(folder / data.name, features=features, labels=catalogue.label_ids, domains=domains)


def folds(stored, forward):
    """The source, and the site's features and labels. The class that is left out is the last."""
    features, domains = stored["features"].astype(float), stored["domains"]
    first, last = (domains == name for name in np.unique(domains)[[0, -1]])
    source, site = (first, last) if forward else (last, first)
    known = int(stored["labels"].max())
    for out in range(known + 1) if known > 1 else ():
        labels = np.r_[:out, known, out:known][stored["labels"]]
        own = features[source & (labels < known)], labels[source & (labels < known)], known
        fitted = Source(logistic_head(*own, PENALTY, WHITEN), FeatureStatistics.fit(*own))
        yield fitted, features[site], labels[site]


def first_of(rows, labels, classes, count):
    return np.concatenate([rows[labels[rows] == each][:count] for each in classes])


def unknown(source, features, labels, foreign, rng):
    (site, test), known = halves(labels, rng), len(source.head.bias)
    points, is_new = np.vstack([features[test], foreign]), labels[test] == known
    for count, is_clean in [*((each, False) for each in LABELS), (LABELS[0], True)]:
        rows = first_of(site, labels, range(known), count)
        others = np.setdiff1d(site[labels[site] < known] if is_clean else site, rows)
        head = refit_labelled(source, features[rows], labels[rows], features[others])
        seen = features[np.append(rows, others)]
        scores = {"afield": source.site_classes(seen, labels[rows], head).novelty(points)}
        if count == LABELS[0] and not is_clean:
            scores = baselines(source, head, seen, labels[rows], points) | scores
        for name, score in scores.items():
            own, far = np.split(score, [len(test)])
            name = f"{name}, {count} labels a class" + ", no unknown at the site" * is_clean
            limit = np.quantile(own[~is_new], 0.95)
            yield name, "AUROC", roc_auc_score(is_new, own)
            yield name, "found at 5%", np.mean(own[is_new] > limit)
            yield name, "foreign found", np.mean(far > limit)


def baselines(source, head, site, labels, points):
    known, own, ends = len(head.bias), unit(site[: len(labels)]), unit(points)
    logits, rank = head(points), len(labels) // 2
    classes = Gaussians.fit(own, labels, known, rank).distance(ends)
    background = Gaussians.fit(unit(site), np.zeros(len(site), int), 1, rank).distance(ends)
    whole = Gaussians.fit(unit(site), Target().predict(head(site)), known, len(site) // 4)
    return {
        "Mahalanobis from the sources": source.reference.novelty(points),
        "Mahalanobis from all the site's images": whole.distance(ends),
        "largest logit": logits.mean(axis=1) - logits.max(axis=1),
        "nearest labelled neighbour": cdist(ends, own).min(axis=1),
        "relative Mahalanobis": classes**2 - background**2,
    }


def new_class(source, features, labels, foreign, rng):
    (site, test), known = halves(labels, rng), len(source.head.bias)
    old, new = (first_of(site, labels, x, NEW_LABELS) for x in (range(known), [known]))
    gaussians = source.reference.features
    gaussians = replace(
        gaussians,
        means=np.pad(gaussians.means, [(0, 1), (0, 0)]),
        counts=np.r_[gaussians.counts, 0],
    )
    grown = Source(
        extended(source.head, range(known), 1), replace(source.reference, features=gaussians)
    )

    def refit(start, rows):
        unlabelled = features[np.setdiff1d(site, rows)]
        return refit_labelled(start, features[rows], labels[rows], unlabelled)

    both = np.append(old, new)
    heads = {
        "not adapted": source.head,
        "adapted without the class": refit(source, old),
        "a probe on the labels alone": logistic_head(features[both], labels[both], known + 1, 1e-3),
        "--add-class": refit(grown, both),
        "--add-class, no other labels": refit(grown, new),
    }
    for name, head in heads.items():
        recalls = list(Target().recalls(head(features[test]), labels[test]).values())
        yield name, "old classes", np.mean(recalls[:known])
        yield name, "new class", recalls[known]


def print_table(measure, cases, draws):
    """Each figure is a mean over the sets, followed by the sets' own."""
    cells = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    rng = np.random.default_rng(0)
    for name, fold, foreign in cases * draws:
        for row, column, value in measure(*fold, foreign, rng):
            cells[row][column][name].append(100 * value)
    for number, (row, columns) in enumerate(cells.items()):
        if not number:
            print(f"\n| {measure.__name__} |", " | ".join(columns), "|")
            print("|---|" + "--:|" * len(columns))
        means = ([np.mean(x) for x in sets.values()] for sets in columns.values())
        figures = (f"{np.mean(x):.1f} ({', '.join(f'{y:.0f}' for y in x)})" for x in means)
        print(f"| {row} |", " | ".join(figures), "|", flush=True)


if __name__ == "__main__":
    measures = {each.__name__: each for each in (unknown, new_class)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--store", type=Path, help="a folder for the sets' features")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--forward", action="store_true")
    parser.add_argument("--only", nargs="+", choices=measures, default=measures)
    options = parser.parse_args()
    if options.store:
        for path in options.paths:
            store(path, options.store)
    else:
        tables = {path.stem: dict(np.load(path)) for path in options.paths}
        cases = []
        for name, table in tables.items():
            foreign = np.vstack([x["features"][::40] for x in tables.values() if x is not table])
            cases += [(name, fold, foreign) for fold in folds(table, options.forward)]
        print("In brackets:", ", ".join(dict.fromkeys(name for name, *_ in cases)))
        for name in options.only:
            print_table(measures[name], cases, options.draws)
