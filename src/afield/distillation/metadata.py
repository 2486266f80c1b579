"""What a student knows beside its weights."""

import numpy as np

from afield.adaptation.inputs import group_names
from afield.distillation.split import Split, given_classes, strata_of
from afield.inference.appearance import IMAGES_MEASURED, measure_appearance
from afield.inference.backends.torch import Classifier
from afield.inference.features import FeatureTable, extract_features
from afield.inference.metadata import ModelMetadata
from afield.inference.novelty import FeatureStatistics
from afield.inference.predictor import Predictor
from afield.models.classifier import ClassifierModule
from afield.runtime.distributed import Runtime


def with_metadata(
    module: ClassifierModule, teacher: Predictor, split: Split, runtime: Runtime
) -> Classifier:
    """The student. Its novelty is measured from the given images, since it was tested on such."""
    old, table = teacher.metadata, split.training
    seen = old.seen.without("calibration").add("distilling", table.fingerprints, group_names(table))
    files = [table.catalogue.source(index) for index in table.sample(IMAGES_MEASURED).ids.tolist()]
    # The labels that adapted the teacher now shape the backbone, as after `adapt --tune`.
    labelled = sum(len(each.fingerprints) for each in seen.batches if each.role == "adapting")
    metadata = ModelMetadata(
        old.classes,
        old.sources,
        old.intensity,
        old.temperature,
        appearance=measure_appearance(files, teacher.preprocessing, threads=False),
        adaptation={"tuned_on": labelled} if labelled else None,
        channels=old.channels,
        class_prior=tuple(given_classes(table.target, table.logits).mean(axis=0).tolist()),
        seen=seen,
        thresholds=old.thresholds,
    )
    model = Classifier(module, metadata, str(runtime.device))

    def statistics(table: FeatureTable) -> FeatureStatistics:
        found = extract_features(model, table, cached=False, progress=runtime.progress.shown)
        strata, classes = strata_of(table)[np.isin(table.ids, found.ids)], len(old.classes)
        if table.target.multi_label:
            distinct, strata = np.unique(strata, return_inverse=True)
            classes = len(distinct)
        return FeatureStatistics.fit(found.features, strata, classes)

    return model.derive(
        reference=statistics(table),
        source_reference=split.sources and statistics(split.sources),
        parent=teacher.model_id,
    )
