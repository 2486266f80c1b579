"""Gathering what a run's report shows: the confusion matrix, the worst mistakes, a projection."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from afield.data.catalogue import label_text
from afield.data.loading.reader import CatalogueReader
from afield.errors import AfieldError
from afield.inference.backends.torch import Classifier
from afield.inference.extract import to_input
from afield.inference.predictor import refuse
from afield.interpret.maps import main_map
from afield.interpret.overlay import overlay, sheet
from afield.metrics.calibration import reliability
from afield.metrics.predictions import Predictions
from afield.seeds import stream
from afield.views.boxes import boxed_image
from afield.views.findings import MISTAKES_SHOWN, Findings
from afield.views.pages import image_url

log = logging.getLogger(__name__)

_EMBEDDING_WIDTH = 64
_THUMBNAIL, _BOXED = 128, 400
_MOST_POINTS = 400  # Of the sources, and as many held out.
_LEAST_POINTS_FOR_TSNE = 200


def embed(features: np.ndarray) -> np.ndarray:
    """A short random projection: it keeps distances, and a large domain's rows fit in memory."""
    shape = features.shape[1], _EMBEDDING_WIDTH
    return features @ stream("embed").standard_normal(shape, np.float32)


def gather_findings(
    model: Classifier,
    reader: CatalogueReader,
    sources: Mapping[str, Predictions],
    holdout: Mapping[str, Predictions],
    pictures: bool = True,
) -> Findings:
    """A run's folder goes to other sites, so it never holds a picture from a source domain."""
    sources = {name: replace(each, features=embed(each.features)) for name, each in sources.items()}
    groups = {"sources": sources, "holdout": holdout}
    joined = {name: Predictions.join(each.values()) for name, each in groups.items() if each}
    if not joined:
        return Findings([], [], {}, [], "")
    catalogue, scored = reader.catalogue, joined.get("holdout") or joined["sources"]

    def true_class(found: Predictions, row: int) -> str:
        known = found.labels[row]
        if found.present is not None:
            return label_text(known, model.classes)
        own = catalogue.label_ids[found.indices[row]]
        return model.classes[known] if known >= 0 else catalogue.classes[own]

    def given(row: int) -> str:
        if scored.present is None:
            return model.classes[scored.predicted[row]]
        return label_text(scored.present[row], model.classes)

    pairs = np.stack([catalogue.label_ids[scored.indices], scored.predicted])
    _, firsts, counts = np.unique(pairs, axis=1, return_index=True, return_counts=True)
    wrong = np.flatnonzero(~scored.correct)
    worst = wrong[np.argsort(-scored.confidence[wrong], kind="stable")[:MISTAKES_SHOWN]]
    sample = Predictions.join(
        each.take(stream("points").permutation(len(each.indices))[:_MOST_POINTS])
        for each in joined.values()
    )
    places, projection = _lay_out(sample.features)
    return Findings(
        confusion=[
            (true_class(scored, row), model.classes[scored.predicted[row]], int(count))
            for row, count in zip(firsts, counts, strict=True)
            if scored.present is None
        ],
        mistakes=[
            {
                "path": catalogue.name(scored.indices[row]),
                "domain": catalogue.domain(scored.indices[row]),
                "truth": true_class(scored, row),
                "label": given(row),
                "confidence": float(scored.confidence[row]),
                "picture": _picture(model, reader, scored.indices[row], scored.predicted[row])
                if pictures and catalogue.domain(scored.indices[row]) not in model.sources
                else None,
            }
            for row in worst
        ],
        reliability={name: reliability(e.confidence, e.correct) for name, e in joined.items()},
        points=[
            (x, y, catalogue.domain(sample.indices[row]), true_class(sample, row))
            for row, (x, y) in enumerate(places.round(3).tolist())
        ],
        projection=projection,
    )


def _picture(model: Classifier, reader: CatalogueReader, index: int, label: int) -> str | None:
    """The image beside its map. A finished training is not lost to a picture that fails."""
    try:
        how = model.preprocessing
        if model.metadata.pooling is not None:
            source = reader.catalogue.source(index)
            (prediction,) = model.stream([source], refuse, cached=True)
            return image_url(boxed_image(source, how, prediction.boxes or (), _BOXED), "jpeg")
        image = how.read(reader.catalogue.source(index))
        pixels = to_input([how(image)], model.module.backbone.spec, model.device)
    except AfieldError:
        return None
    scale = _THUMBNAIL / max(image.size)
    small = image.resize([max(1, round(scale * side)) for side in image.size])
    pictures = [small]
    try:
        found = main_map(model.module, pixels, int(label))
        pictures.append(overlay(small, found.grid, found.limits))
    except Exception as error:  # A user's own module may allow no hook or gradient.
        log.debug("No map for the report: %s", error)
    return image_url(sheet([[("", picture) for picture in pictures]]), "jpeg")


def _lay_out(vectors: np.ndarray) -> tuple[np.ndarray, str]:
    """Two coordinates for each vector. With few, t-SNE would show clusters that are not there."""
    centred = np.nan_to_num(vectors - vectors.mean(axis=0), posinf=0, neginf=0).astype(np.float64)
    if len(centred) < 3 or not centred.any():
        return np.zeros((0, 2)), ""
    places, projection = centred @ np.linalg.svd(centred, False)[2][:2].T, "PCA"
    if len(centred) >= _LEAST_POINTS_FOR_TSNE:
        from sklearn.manifold import TSNE

        start = 1e-4 * places / places[:, 0].std()
        tsne = TSNE(init=start, max_iter=400, random_state=0, n_jobs=1)
        places, projection = tsne.fit_transform(centred).astype(np.float64), "t-SNE"
    return (places - places.min(axis=0)) / np.maximum(np.ptp(places, axis=0), 1e-12), projection
