"""How often afield's 95% intervals hold the true value, over a grid of small simulated test sets.

    python benchmarks/interval_coverage.py [DRAWS]

It prints each kind of interval's lowest and median coverage, and its width as a multiple of the
central 95% of the estimates themselves, which no interval can know.
"""

import itertools
import sys
from collections import defaultdict

import numpy as np
from scipy.special import softmax

from afield.metrics.classification import classification_scores, paired_difference
from afield.metrics.estimates import mean_score_interval, proportion_interval
from afield.metrics.folds import VARIANCE_INFLATION, deal_folds
from afield.metrics.intervals import mean_interval

DRAWS = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
rng = np.random.default_rng(0)
results = defaultdict(list)

# The class of each group (None: its images have any class), and each group's number of images.
DESIGNS = {
    "10 positives, 200 negatives": ([1] * 10 + [0] * 200, [1] * 210),
    "10 positives, 10 negatives": ([1] * 10 + [0] * 10, [1] * 20),
    "5 classes of 10": ([0, 1, 2, 3, 4] * 10, [1] * 50),
    "10 groups of 20": ([None] * 10, [20] * 10),
    "10 groups of one class each": ([0, 1] * 5, [20] * 10),
    "10 unequal groups": ([None] * 10, [4, 4, 6, 6, 10, 10, 20, 20, 40, 80]),
    "100 positives, 200 negatives": ([1] * 100 + [0] * 200, [1] * 300),
}


def draw(design, separation, failing, repeats=1):
    """Two related models. The second fails wholly on a fraction `failing` of the groups."""
    kinds, sizes = (each * repeats for each in design)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    truth = rng.integers(0, 2, len(groups)) if kinds[0] is None else np.array(kinds)[groups]
    width = truth.max() + 1
    noise = 0.6 * rng.normal(size=(len(sizes), width))[groups]
    noise += 0.8 * rng.normal(size=noise.shape)
    signs = np.where(rng.random(len(sizes)) < failing, -1, 1)[groups, None]
    signal = separation * np.eye(width)[truth]
    logits = 0.8 * signal + noise + 0.4 * rng.normal(size=noise.shape), signs * signal + noise
    return truth, *((each.argmax(axis=1), softmax(each, axis=1)) for each in logits), groups + 1


def measure(truth, first, second, groups):
    """By kind, the value and its interval."""
    paired = paired_difference(truth, first, second, groups, "abcde")
    scores = classification_scores(truth, *second, groups, "abcde")
    found = {name: (paired[name]["second"], ends) for name, ends in scores["interval"].items()}
    found |= {f"difference in {k}": (paired[k]["difference"], paired[k]["interval"]) for k in found}
    own = scores["by_class"]["b"]
    found |= {f"a class's {name}": (own[name], ends) for name, ends in own["interval"].items()}
    gap = paired["by_class"]["b"]["sensitivity"]
    return found | {"difference in sensitivity": (gap["difference"], gap["interval"])}


def record(kind, setting, draws):
    """Each draw is the true value, the estimate and its interval."""
    true, values, low, high = np.array([(t, v, *ends) for t, v, ends in draws if ends]).T
    spread = np.ptp(np.quantile(values - true, [0.025, 0.975]))
    ratio = np.mean(high - low) / spread if spread else np.nan
    results[kind].append((np.mean((low - 1e-9 <= true) & (true <= high + 1e-9)), ratio, setting))


def kfold(groups, each, width, separation):
    """A nearest-mean classifier's pooled accuracy, against its folds' models on new images."""

    def sample(count):
        ids = np.arange(count * each) // each
        points = 0.6 * rng.normal(size=(count, width))[ids]
        points += 0.8 * rng.normal(size=points.shape)
        points[:, 0] += separation * (ids % 2 - 0.5)
        return points, ids % 2, ids

    (points, labels, ids), (new, new_labels, _) = sample(groups), sample(2000 // each * 2)
    folds, right, true = deal_folds(labels, ids, 5, int(rng.integers(2**31))), 0 * labels, []
    for fold in range(5):
        low, high = (points[(folds != fold) & (labels == c)].mean(axis=0) for c in (0, 1))
        right[folds == fold] = (((points - (low + high) / 2) @ (high - low) > 0) == labels)[
            folds == fold
        ]
        true.append(np.mean(((new - (low + high) / 2) @ (high - low) > 0) == new_labels))
    scores = classification_scores(
        0 * right, 1 - right, new[:, :0], ids + 1, "ab", VARIANCE_INFLATION
    )
    return np.mean(true), right.mean(), scores["interval"]["accuracy"]


for (name, design), separation, failing in itertools.product(
    DESIGNS.items(), (0.7, 2.3, 4), (0, 0.15)
):
    true = measure(*draw(design, separation, failing, 20_000 // len(design[0])))
    draws = [measure(*draw(design, separation, failing)) for _ in range(DRAWS)]
    for kind, (value, _) in true.items():
        setting = f"{name}, separation {separation}, failing {failing}"
        record(kind, setting, [(value, *each[kind]) for each in draws])

groups, everything = np.arange(200) // 20 + 1, np.ones(200, bool)
for a, b in (1.8, 0.2), (0.4, 0.1), (1, 1), (8, 2), (45, 5):
    hits = rng.random((DRAWS, 200)) < rng.beta(a, b, (DRAWS, 10))[:, groups - 1]
    draws = [(a / (a + b), x.mean(), proportion_interval(x, everything, groups)) for x in hits]
    record("accuracy", f"10 groups of 20, Beta({a}, {b})", draws)
    for domains in 3, 4, 10:
        scores = rng.beta(a, b, (DRAWS, domains))
        draws = [(a / (a + b), x.mean(), mean_score_interval(x)) for x in scores]
        record("mean over domains", f"{domains} domains, Beta({a}, {b})", draws)

for seeds, images in itertools.product((3, 10), (50, 1000)):
    gaps = (
        rng.binomial(images, 0.85, (DRAWS, seeds)) - rng.binomial(images, 0.8, (DRAWS, seeds))
    ) / images
    draws = [(0.05, x.mean(), mean_interval(x.tolist())) for x in gaps if np.ptp(x) > 1e-9]
    record("difference over seeds", f"{seeds} seeds, {images} images", draws)

for (count, each), width, separation in itertools.product(((10, 10), (100, 1)), (2, 50), (0, 1, 3)):
    setting = f"{count} groups of {each}, {width} features, separation {separation}"
    record("k-fold's mean", setting, [kfold(count, each, width, separation) for _ in range(DRAWS)])

for kind, rows in results.items():
    coverage, ratios, _ = zip(*rows, strict=True)
    print(
        f"{kind:32} {len(rows):3} settings; lowest {min(coverage):.1%}, median "
        f"{np.median(coverage):.1%}; width × {np.nanmedian(ratios):.2f}; worst: {min(rows)[2]}"
    )
