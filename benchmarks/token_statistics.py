"""What the statistics that stylization mixes say about an image, block by block.

    python benchmarks/token_statistics.py DATA [BACKBONE [IMAGE_SIZE]]

Stylization keeps the label, so it assumes that μ and σ tell the domain and not the class. A
cross-validated linear probe tries both. The last column is the share of the variance over tokens
that the largest 2% of them hold.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from afield.data.images.preprocess import Preprocessing
from afield.data.loading.threads import chunks
from afield.inference.extract import to_input
from afield.models.create import create_backbone
from afield.models.settings import DEFAULT_BACKBONE, ModelSettings
from afield.styles.choice import eligible_blocks

MOST_IMAGES = 420


def probe(statistics, names):
    model = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 4, 5)))
    return cross_val_score(model, statistics, names, cv=KFold(5)).mean()


@torch.no_grad()
def main(data, name=DEFAULT_BACKBONE, size=224):
    files = np.random.default_rng(0).permutation(sorted(Path(data).glob("*/*/*")))[:MOST_IMAGES]
    backbone = create_backbone(ModelSettings(name, image_size=int(size))).eval()
    seen = {block: [] for block in backbone.network.blocks[: eligible_blocks(backbone.depth)]}

    def note(block, inputs, tokens):
        energy = (tokens - tokens.mean(dim=1, keepdim=True)).square().sum(dim=2)
        largest = energy.topk(round(0.02 * energy.shape[1])).values.sum(dim=1) / energy.sum(dim=1)
        seen[block].append(torch.column_stack([largest, tokens.mean(dim=1), tokens.std(dim=1)]))

    for block in seen:
        block.register_forward_hook(note)
    read = Preprocessing(backbone.spec.image_size)
    for batch in chunks(files, 16):
        backbone(to_input(list(map(read, batch)), backbone.spec, torch.device("cpu")))
    for number, parts in enumerate(seen.values(), start=1):
        rows = torch.cat(parts).numpy()
        domain, label = (probe(rows[:, 1:], [file.parts[i] for file in files]) for i in (-3, -2))
        print(f"{number}: domain {domain:.0%}, class {label:.0%}, largest {rows[:, 0].mean():.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
