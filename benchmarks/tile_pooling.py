"""Compare poolings of the same tile features: afield's top-k, the mean, and gated attention.

    python benchmarks/tile_pooling.py DATA --tile 256 --image-size 112

DATA has two classes. Its test part is scored if it has one, and otherwise five folds, dealt by
group. Gated attention (Ilse, Tomczak and Welling, 2018) is given its best test score among its
settings and epochs, which flatters it.
"""

import argparse
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from afield.data.names import Part
from afield.metrics.folds import deal_folds
from afield.runs.inputs import RunInputs
from afield.runs.prepare import prepare, start_runtime
from afield.runs.settings import resolve_settings
from afield.runs.tiled import frozen_model, read_bags, tiling_of
from afield.training.mil import Bags, fit_tiled_head

EPOCHS = (10, 30)


class GatedAttention(nn.Module):
    def __init__(self, width, hidden=32):
        super().__init__()
        self.gates, self.score = nn.Linear(width, 2 * hidden), nn.Linear(hidden, 1)
        self.head = nn.Linear(width, 1)

    def forward(self, tiles):
        value, gate = self.gates(tiles).chunk(2, dim=1)
        return self.head(self.score(value.tanh() * gate.sigmoid()).softmax(0).T @ tiles)[0, 0]


def gated_attention(train, test, rate):
    """The test images' scores after each number of `EPOCHS`, on standardised features."""
    torch.manual_seed(0)
    tiles = np.concatenate(train.features)
    mean, deviation = tiles.mean(axis=0), tiles.std(axis=0) + 1e-6
    seen, new = ([torch.tensor((x - mean) / deviation) for x in b.features] for b in (train, test))
    model, labels = GatedAttention(tiles.shape[1]), torch.tensor(train.labels).float()
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.1, fused=True)
    loss = nn.BCEWithLogitsLoss(pos_weight=1 / labels.mean() - 1)
    for epoch in range(1, EPOCHS[-1] + 1):
        for batch in torch.randperm(len(seen)).split(4):
            optimizer.zero_grad()
            loss(torch.stack([model(seen[image]) for image in batch]), labels[batch]).backward()
            optimizer.step()
        if epoch in EPOCHS:
            yield [model(each).item() for each in new]


def take(bags, kept):
    features, marks = ([x[i] for i in np.flatnonzero(kept)] for x in (bags.features, bags.marks))
    return Bags(features, bags.labels[kept], bags.groups[kept], marks)


def scores_of(train, test, run):
    unmarked = replace(train, marks=[None] * len(train.marks))
    cases = {"mean": (unmarked, 0), "top-k": (unmarked, None)}
    if any(each is not None for each in train.marks):
        cases["top-k with masks or boxes"] = train, None
    for name, (bags, top) in cases.items():
        pooling, head, _ = fit_tiled_head(bags, run.metadata.classes, tiling_of(run), top)
        yield (name, None), np.diff(head(np.stack([*map(pooling, test.features)])))[:, 0]
    for rate in (3e-4, 3e-3):
        names = product(["gated attention"], product([rate], EPOCHS))
        yield from zip(names, gated_attention(train, test, rate), strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--tile", type=int, required=True)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--set", action="append")
    options = parser.parse_args()
    flags = {"tile": options.tile, "image_size": options.image_size}
    settings = resolve_settings(flags, None, options.set)
    inputs = RunInputs.open(options.data, settings.data)
    with start_runtime(settings.train) as runtime:
        run = prepare(inputs, settings, runtime)
        catalogue = run.screening.catalogue
        read, bags = read_bags(inputs, run, frozen_model(run), np.arange(len(catalogue)), "Reading")
    folds = deal_folds(bags.labels, bags.groups, 5)
    is_test = catalogue.parts[read] == Part.TEST
    tests = [is_test] if is_test.any() else [folds == n for n in range(5)]
    aurocs = {}
    for held in tests:
        for name, scores in scores_of(take(bags, ~held), take(bags, held), run):
            aurocs.setdefault(name, []).append(roc_auc_score(bags.labels[held], scores))
    print("| pooling | AUROC, the mean over folds |")
    for kind in dict.fromkeys(name for name, _ in aurocs):
        print(f"| {kind} | {max(np.mean(x) for key, x in aurocs.items() if key[0] == kind):.3f} |")


if __name__ == "__main__":
    main()
