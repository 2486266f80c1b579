"""A square input against one of the images' own shape, at the same number of patches.

    python benchmarks/aspect.py DATA [--backbone NAME] [--side 168] [--group REGEX]

DATA has two classes. The score is the AUROC of a logistic probe on frozen features, from 5-fold
cross-validation, as the mean and deviation of 10 shuffles.
"""

import argparse
import re

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from afield.data.images.preprocess import Preprocessing
from afield.data.loading.reader import CatalogueReader
from afield.data.open import open_data
from afield.data.settings import DataSettings
from afield.inference.embed import feature_extractor
from afield.runs.aspect import common_aspect, with_aspect


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--backbone")
    parser.add_argument("--side", type=int, default=168)
    parser.add_argument("--group", default=".*", help="The part of a path that names its group")
    options = parser.parse_args()
    catalogue = open_data(options.data, DataSettings())
    everything, labels = np.arange(len(catalogue)), catalogue.label_ids
    groups = [re.search(options.group, catalogue.key(index))[0] for index in everything]
    aspect = common_aspect(CatalogueReader(catalogue, Preprocessing(options.side), 0), everything)
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=500))

    def measure(size):
        model = feature_extractor(DataSettings(), options.backbone, image_size=size)
        pixels = [model.preprocessing(catalogue.source(index)) for index in everything]
        features, scores = np.array([each.features for each in model.score(pixels)]), []
        for seed in range(10):
            folds = StratifiedGroupKFold(5, shuffle=True, random_state=seed)
            found = cross_val_predict(
                probe, features, labels, groups=groups, cv=folds, method="decision_function"
            )
            scores.append(roc_auc_score(labels, found))
        print(f"{size}: AUROC {np.mean(scores):.3f} ± {np.std(scores):.3f}", flush=True)
        return model.module.backbone.patch_size

    measure(with_aspect(options.side, aspect, measure(options.side)))


if __name__ == "__main__":
    main()
