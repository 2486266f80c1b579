"""Multi-label training against a logistic probe for each label, on the MIML scenes.

    python benchmarks/multi_label.py MIML_DATASET --out DIR

MIML_DATASET has images/ and miml_labels_1.csv (Zhou and Zhang, 2006). A random subset is split
into a source and a test part. The probe is fitted on all of the source, with its penalty chosen by
cross-validation, and afield sets some of it aside for validation.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler

import afield
from afield.metrics.estimates import Estimate, difference_interval
from afield.metrics.multi_label import average_precision, multi_label_scores
from afield.views.outcomes import with_interval


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--source", type=int, default=800)
    parser.add_argument("--test", type=int, default=500)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--frozen", action="store_true", help="Leave out the fine-tuned run.")
    options = parser.parse_args()
    table = pandas.read_csv(options.data / "miml_labels_1.csv")
    table = table.sample(options.source + options.test, random_state=0)
    paths = [str(options.data / "images" / name) for name in table.pop("Filenames")]
    names, labels, cut = list(table.columns), table.to_numpy(), options.source
    data = table.assign(path=paths, domain=["source"] * cut + ["test"] * options.test)

    features = afield.embed(paths, image_size=options.image_size)
    features = StandardScaler().fit(features[:cut]).transform(features)
    penalties = {"C": [1e-3, 1e-2, 1e-1, 1]}
    search = GridSearchCV(LogisticRegression(max_iter=500), penalties, scoring="neg_log_loss", cv=3)
    probe = OneVsRestClassifier(search)
    scores = probe.fit(features[:cut], labels[:cut]).predict_proba(features[cut:])
    results = {"a logistic probe for each label": (scores, scores >= 0.5)}
    for title, steps in (("`--steps 0`", 0), ("default", None))[: 2 - options.frozen]:
        out = options.out / f"steps-{steps}"
        run = afield.train(data, "test", out, steps=steps, image_size=options.image_size)
        found = afield.load(run).predict(paths[cut:])
        scores = np.array([[each.probabilities[name] for name in names] for each in found])
        results[title] = scores, np.array([np.isin(names, each.labels) for each in found])

    truth, alone = labels[cut:], np.arange(options.test)

    def precision(scores: np.ndarray) -> Estimate:
        pairs = zip(truth.T, scores.T, strict=True)
        return Estimate.mean(average_precision(y == 1, y == 0, x, alone) for y, x in pairs)

    baseline = precision(next(iter(results.values()))[0])
    for title, (scores, present) in results.items():
        found = multi_label_scores(truth, present, scores, 0 * alone, names)
        keys = "average_precision", "macro_f1", "accuracy"
        cells = [with_interval(found[key], found["interval"][key]) for key in keys]
        low, high = difference_interval(baseline, own := precision(scores))
        gain = f"{100 * (own.value - baseline.value):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
        print("|", " | ".join([title, cells[0], gain, *cells[1:]]), "|")


if __name__ == "__main__":
    main()
