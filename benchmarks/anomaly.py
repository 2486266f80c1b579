"""Compare the anomaly detector with nearest neighbours on `afield.embed`, on each crack surface.

    python benchmarks/anomaly.py FOLDER/cracks --good 60

FOLDER/cracks holds surface/{intact,crack}/image. Both are fitted on a random draw of a surface's
intact images, and are tested on `--test` others and as many cracks.
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.neighbors import NearestNeighbors

import afield
from afield.metrics.classification import overall_estimates
from afield.views.outcomes import with_interval


def nearest_neighbour_auroc(good, test, truth):
    index = NearestNeighbors(n_neighbors=1, metric="cosine").fit(afield.embed(good, progress=False))
    distances = index.kneighbors(afield.embed(test, progress=False))[0]
    scores = np.c_[-distances, distances]
    auroc = overall_estimates(truth, truth, scores, np.arange(len(truth)))["auroc"]
    return with_interval(auroc.value, auroc.interval())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--good", type=int, default=60)
    parser.add_argument("--test", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| surface | nearest neighbour | detector | false alarms | cracks found |")
    for surface in sorted(options.folder.glob("*/")):
        rng = np.random.default_rng(options.seed)
        intact, cracks = (
            rng.permutation(sorted(surface.glob(f"{x}/*"))) for x in ("intact", "crack")
        )
        good, others = intact[: options.good], intact[options.good :][: options.test]
        cracks = cracks[: options.test]
        with TemporaryDirectory() as scratch:
            parts = {"train/intact": good, "test/intact": others, "test/crack": cracks}
            for name, paths in parts.items():
                (folder := Path(scratch, "data", name)).mkdir(parents=True)
                for path in paths:
                    shutil.copy(path, folder)
            run = afield.train(Path(scratch, "data"), out=Path(scratch, "run"), progress=False)
        (auroc,), (interval,), (recalls,) = (
            run.summary[f"holdout_{key}"].values()
            for key in ("auroc", "interval", "class_accuracy")
        )
        truth = np.repeat([0, 1], [len(others), len(cracks)])
        plain = nearest_neighbour_auroc(list(good), [*others, *cracks], truth)
        rates = f"{1 - recalls['intact']:.0%} | {recalls['crack']:.0%}"
        cells = surface.name, plain, with_interval(auroc, interval["auroc"]), rates
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
