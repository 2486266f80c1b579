"""`assess` and `adapt` on the held-out domains of finished runs, as Markdown tables.

    python benchmarks/new_site.py RUN... [--draws N]

Each run's features are computed once and kept in RUN/new_site.npz. A held-out domain is cut into
halves. One is the folder that a user brings, and supplies any labels; the other is scored; then
they change places. Figures are balanced accuracy, averaged over a run's domains. False alarms are
counted on source validation images, against statistics of training images alone.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.special import softmax

from afield.adaptation.sampling import pick_to_label
from afield.inference.novelty import FeatureStatistics
from afield.inference.shift_test import compare_batch

LABELS, SKEW, BATCHES = (1, 2, 5, 10, 20), 8, (5, 10, 30, 100)


def compute_features(run, model):
    """Rows of features, class and domain: of "train", "validation" and "test" images."""
    from afield.data.settings import DataSettings
    from afield.data.splits.split import split_data
    from afield.inference.labelled import LabelledImages
    from afield.runs.inputs import RunInputs
    from afield.training.head import even_sample

    config = json.loads((run / "config.json").read_text())
    data, cap = config["data"], config["settings"]["data"]["max_validation"]
    settings, seed = DataSettings(max_validation=cap), config["settings"]["train"]["seed"]
    screener = RunInputs.open(data["absolute_location"], settings).screener
    screening = screener.screen(settings, [*data["sources"], *data["holdout"]])
    split = split_data(screening, data["sources"], data["holdout"], settings, seed)
    loader = LabelledImages.open(model, data["absolute_location"]).loader
    train = even_sample(split.train, loader.labels, 200, np.random.default_rng(0))
    for name, parts in {"train": train, "validation": split.validation, "test": split.test}.items():
        found = LabelledImages(loader, parts).predict(model, name, features=True).values()
        yield (
            name,
            np.vstack([np.c_[x.features, x.labels, 0 * x.labels + i] for i, x in enumerate(found)]),
        )


def measure_run(run, draws):
    """The figures of each held-out domain."""
    import afield
    from afield.adaptation.adapt import source_of

    model = afield.load(run)
    if not (stored := run / "new_site.npz").exists():
        np.savez(stored, **dict(compute_features(run, model)))
    parts = {name: (x[:, :-2], *x[:, -2:].T.astype(int)) for name, x in np.load(stored).items()}
    alarms = false_alarms(parts["train"], parts["validation"], len(model.sources))
    features, labels, domains = parts["test"]
    return [
        measure(source_of(model), features[domains == each], labels[domains == each], draws)
        | alarms
        for each in np.unique(domains)
    ]


def false_alarms(train, validation, sources):
    rng, (features, labels, domains) = np.random.default_rng(0), validation
    reference = FeatureStatistics.fit(*train[:2], labels.max() + 1)
    kinds = {
        "any images": [labels >= 0],
        "one class": [labels == each for each in np.unique(labels)],
        "one source": [domains == each for each in np.unique(domains)],
    }
    found = {}
    for kind, pools in kinds.items():
        batches = (
            rng.permutation(features[pools[draw % len(pools)]])[:size]
            for size in BATCHES
            for draw in range(50)
        )
        verdicts = [compare_batch(batch, reference, sources).verdict for batch in batches]
        found[f"false alarms, {kind}"] = 100 * np.mean(np.array(verdicts) == "shifted")
    return found


def balanced(head, features, labels, mix=None):
    """The mean of the classes' accuracies, or their mean under a mix."""
    recalls = np.bincount(labels, head(features).argmax(axis=1) == labels) / np.bincount(labels)
    return 100 * np.average(recalls, weights=mix)


def measure(source, features, labels, draws):
    rng, found, classes = np.random.default_rng(0), defaultdict(list), labels.max() + 1
    for draw in range(draws):
        order = rng.permutation(len(labels))
        order = order[np.argsort(labels[order], kind="stable")]
        for brought, scored in ((order[::2], order[1::2]), (order[1::2], order[::2])):
            x, y, test = features[brought], labels[brought], (features[scored], labels[scored])
            members = [np.flatnonzero(y == c) for c in range(classes)]

            def refitted(rows, x=x, y=y, test=test):
                rest = np.delete(x, rows, 0)
                return balanced(
                    source.refit(x[rows], y[rows], rest, source.likely_mix(rest)), *test
                )

            found["not adapted"].append(balanced(source.head, *test))
            found["no labels"].append(balanced(source.adapt(x).head, *test))
            stated = source.adapt(x, np.bincount(y) / len(y))
            found["no labels, mix stated"].append(balanced(stated.head, *test))
            for count in LABELS:
                rows = np.concatenate([rng.permutation(each)[:count] for each in members])
                found[f"{count} a class"].append(refitted(rows))
            for count in (2, 5):
                picked = pick_to_label(x, source.head(x), count * classes)
                found[f"{count} × classes, picked by `assess`"].append(refitted(picked))
                drawn = rng.permutation(len(y))[: count * classes]
                found[f"{count} × classes, drawn at random"].append(refitted(drawn))

            common = members[(draw + int(brought[0])) % classes]
            few = max(len(common) // SKEW, 1)
            rows = np.concatenate([each if each is common else each[:few] for each in members])
            mix = np.bincount(y[rows]) / len(rows)
            for name, stated in (("skewed", None), ("skewed, mix stated", mix)):
                head = source.adapt(x[rows], stated).head
                for score, weights in (("balanced accuracy", None), ("accuracy", mix)):
                    gain = balanced(head, *test, weights) - balanced(source.head, *test, weights)
                    found[f"{name}: gain in {score}"].append(gain)

    whole = source.adapt(features).head
    found["no labels, on the very images that it adapted to"] = [balanced(whole, features, labels)]
    for label in range(classes):
        own = features[labels == label]
        adapted = source.adapt(own)
        before, after = (np.mean(h(own).argmax(1) == label) for h in (source.head, adapted.head))
        found["one class only: gain in accuracy"].append(100 * (after - before))
        found["one class only: warned"].append(100 * bool(adapted.warnings))
    for size in BATCHES:
        for _ in range(20):
            batch = features[rng.permutation(len(labels))[:size]]
            test = compare_batch(batch, source.reference, len(source.card.sources))
            found[f"called shifted, of {size} images"].append(100 * (test.verdict == "shifted"))
    shares = softmax(source.head(features) / source.card.temperature, axis=1)
    error = shares.max(axis=1).mean() - np.mean(shares.argmax(axis=1) == labels)
    found["error of the mean confidence as an estimate of accuracy"].append(100 * abs(error))
    return {name: np.mean(values) for name, values in found.items()}


def print_table(columns):
    """`columns` has, by run, the figures of each of its domains."""
    print("| |", " | ".join(columns), "| mean |\n|---|" + "--:|" * (len(columns) + 1))
    for name in next(iter(columns.values()))[0]:
        cells = [np.mean([each[name] for each in domains]) for domains in columns.values()]
        print(f"| {name} |", " | ".join(f"{x:.1f}" for x in (*cells, np.mean(cells))), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    options = parser.parse_args()
    print_table({run.name: measure_run(run, options.draws) for run in options.runs})
