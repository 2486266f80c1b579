"""Calibration and novelty on each domain of PACS, with a head on frozen features.

    python benchmarks/new_domain.py PACS [--backbone NAME] [--image-size PIXELS]

The features of up to 130 images per class and domain are computed once and cached. From them come
the models that `afield train --steps 0` would make, by the same functions.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from afield.data.images.preprocess import Preprocessing
from afield.data.loading.reader import CatalogueReader
from afield.data.open import open_data
from afield.data.settings import DataSettings
from afield.inference.novelty import FeatureStatistics
from afield.inference.scoring import Loader, predict_split
from afield.metrics.calibration import binned_error, fit_temperature, reliability
from afield.metrics.predictions import Predictions
from afield.runs.prepare import build_backbone, build_method
from afield.runs.settings import resolve_settings
from afield.runtime.distributed import Runtime
from afield.training.head import logistic_head

PER_CLASS, VALIDATION = 130, 450


def compute_features(catalogue, settings, cache):
    rng, classes = np.random.default_rng(0), range(len(catalogue.classes))
    parts = {}
    for domain in catalogue.domains:
        own = catalogue.indices(domain)
        drawn = [rng.permutation(own[catalogue.label_ids[own] == c])[:PER_CLASS] for c in classes]
        parts[domain] = np.sort(np.concatenate(drawn))
    method = build_method(
        settings, build_backbone(settings)[0], catalogue.classes, catalogue.domains
    )
    spec = method.backbone.spec
    reader = CatalogueReader(catalogue, Preprocessing(spec.image_size), 0)
    loader = Loader(reader, catalogue.labels_for(catalogue.classes), Runtime(torch.device("cpu")))
    found = Predictions.join(
        predict_split(method, loader, parts, "Features", features=True).values()
    )
    indices, features = found.indices, found.features
    np.savez(cache, f=features, y=catalogue.label_ids[indices], d=catalogue.domain_ids[indices])


def measure(features, labels, held_out, classes, settings):
    rng = np.random.default_rng(0)
    sources = rng.permutation(np.flatnonzero(~held_out))
    validation, train, unseen = np.split(sources, [VALIDATION, VALIDATION + settings.head.images])
    weight, bias = logistic_head(
        features[train], labels[train], len(classes), settings.head.penalty
    )
    logits, target = features @ weight.T + bias, np.flatnonzero(held_out)
    right = logits.argmax(axis=1) == labels
    temperature = fit_temperature(logits[validation], labels[validation])
    reference = FeatureStatistics.fit(features[validation], labels[validation], len(classes))
    confidence, novelty = softmax(logits / temperature, axis=1).max(1), reference.novelty(features)
    raw, both = softmax(logits, axis=1).max(axis=1), np.concatenate([unseen, target])

    def error(confidences, rows):
        return binned_error(reliability(confidences[rows], right[rows]))

    return {
        "accuracy": right[target].mean(),
        "calibration error, held out, no temperature": error(raw, target),
        "calibration error, held out": error(confidence, target),
        "calibration error, other source images": error(confidence, unseen),
        "source images with novelty above 1": np.mean(novelty[unseen] > 1),
        "AUROC of novelty for the held-out domain": roc_auc_score(held_out[both], novelty[both]),
        "AUROC of novelty for mistakes": roc_auc_score(~right[target], novelty[target]),
        "AUROC of confidence for mistakes": roc_auc_score(right[target], confidence[target]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--backbone")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--cache", type=Path, help="an .npz file for the features")
    arguments = parser.parse_args()
    settings = resolve_settings(
        {"backbone": arguments.backbone, "image_size": arguments.image_size}
    )
    catalogue = open_data(arguments.data, DataSettings())
    name = f"{Path(arguments.data).name}-{settings.model.backbone}-{arguments.image_size}"
    cache = arguments.cache or Path("runs", name.replace("/", "-") + ".npz")
    if not cache.exists():
        cache.parent.mkdir(exist_ok=True)
        compute_features(catalogue, settings, cache)
    stored = np.load(cache)
    columns = [
        measure(stored["f"], stored["y"], stored["d"] == number, catalogue.classes, settings)
        for number in range(len(catalogue.domains))
    ]
    print(
        f"{settings.model.backbone + ', in percent':46}", *(f"{d:>12}" for d in catalogue.domains)
    )
    for title in columns[0]:
        print(f"{title:46}", *(f"{100 * column[title]:12.1f}" for column in columns))


if __name__ == "__main__":
    main()
