"""The stage that fits the temperature, and records the features and appearance of the sources."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from afield.data.loading.reader import CatalogueReader
from afield.data.similarity.seen import Role, SeenImages
from afield.errors import AfieldError
from afield.inference.appearance import IMAGES_MEASURED, Appearance, measure_appearance
from afield.inference.metadata import ModelMetadata
from afield.inference.novelty import FeatureStatistics
from afield.inference.scoring import predict_split
from afield.metrics.calibration import fit_temperature
from afield.metrics.multi_label import fit_thresholds
from afield.metrics.predictions import Predictions
from afield.models.backbone import set_precision
from afield.runs.fit import Fitted
from afield.runs.prepare import PreparedData
from afield.seeds import stream
from afield.training.head import even_sample

_MOST_VALIDATION_IMAGES = 3000
_LEAST_IMAGES, _LEAST_PER_CLASS = 300, 5


def calibrate(
    prepared: PreparedData, fitted: Fitted
) -> tuple[ModelMetadata, dict[str, Predictions]]:
    """The completed metadata, and the calibrated predictions on source validation.

    The statistics take training images as well where there are few validation images.
    """
    loader, split, method = prepared.loader, prepared.split, fitted.method
    set_precision(method, "float32")
    loader.reader.stop_keeping()
    classes, rng = len(prepared.metadata.classes), stream("calibration")
    fraction = _MOST_VALIDATION_IMAGES / max(sum(map(len, split.validation.values())), 1)
    validation = {
        domain: np.sort(rng.permutation(indices)[: int(np.ceil(fraction * len(indices)))])
        for domain, indices in split.validation.items()
    }
    lacking = max(_LEAST_IMAGES, _LEAST_PER_CLASS * classes) - sum(map(len, validation.values()))
    training = even_sample(split.train, loader.strata, max(lacking, 0), rng)
    validated, trained = (
        predict_split(method, loader, parts, "Calibrating", features=True)
        for parts in (validation, training)
    )
    seen = Predictions.join([*validated.values(), *trained.values()])
    count = sum(len(each.labels) for each in validated.values())
    on_main = loader.runtime.distributed.on_main
    logits, labels, thresholds = seen.logits[:count], seen.labels[:count], None
    temperature = on_main(lambda: fit_temperature(*seen.target.as_classes(logits, labels)))
    strata = seen.labels
    if seen.target.multi_label:
        thresholds = fit_thresholds(logits / temperature, labels)
        distinct, strata = np.unique(loader.strata[seen.indices], return_inverse=True)
        classes = len(distinct)
    statistics = on_main(lambda: FeatureStatistics.fit(seen.features, strata, classes))
    metadata = with_sources(prepared, statistics)
    metadata = replace(metadata, temperature=temperature, thresholds=thresholds)
    return metadata, {name: each.under(metadata.target) for name, each in validated.items()}


def with_sources(prepared: PreparedData, statistics: FeatureStatistics) -> ModelMetadata:
    """The run's metadata, with all that it records of the source images."""
    loader, on_main = prepared.loader, prepared.loader.runtime.distributed.on_main
    trained_on = np.concatenate(list(prepared.split.train.values()))
    if prepared.screening.catalogue.multi_label:
        counts = (loader.labels[trained_on] == 1).sum(axis=0)
    else:
        counts = np.bincount(loader.labels[trained_on], minlength=len(prepared.metadata.classes))
    return replace(
        prepared.metadata,
        reference=statistics,
        class_prior=tuple((counts / len(trained_on)).tolist()),
        appearance=on_main(lambda: _appearance(loader.reader, trained_on)),
        seen=_seen_images(prepared),
    )


def _seen_images(prepared: PreparedData) -> SeenImages:
    split, catalogue = prepared.split, prepared.screening.catalogue
    sources, seen = list(split.train), SeenImages()
    fingerprints = prepared.screening.image_fingerprints(sources, prepared.metadata.intensity)
    roles: dict[Role, dict] = {"training": split.train, "validation": split.validation}
    for role, parts in roles.items():
        indices = np.concatenate(list(parts.values()))
        seen = seen.add(role, fingerprints[indices], list(map(catalogue.group, indices.tolist())))
    return seen


def _appearance(reader: CatalogueReader, indices: np.ndarray) -> Appearance | None:
    sources = []
    for index in stream("appearance").permutation(indices)[:IMAGES_MEASURED].tolist():
        with suppress(AfieldError):
            sources.append(reader.catalogue.source(index))
    return measure_appearance(sources, reader.preprocessing, threads=reader.thread_safe)
