"""Tuning a finished model's backbone on the labelled images of a new site."""

from afield.data.loading.reader import CatalogueReader
from afield.inference.backends.torch import Classifier
from afield.inference.image_set import ImageSet
from afield.inference.predictor import Predictor
from afield.inference.scoring import Loader
from afield.progress import Progress
from afield.runtime.context import Runtime
from afield.training.few_shot import steps_for, tune_copy


def tune_backbone(model: Predictor, images: ImageSet, progress: bool) -> Predictor:
    assert isinstance(model, Classifier)
    reader = CatalogueReader(images.catalogue, model.preprocessing, images.max_unreadable)
    labels = images.catalogue.labels_for(model.classes)
    loader = Loader(reader, labels, Runtime(model.device, Progress(progress)))
    with loader.runtime.progress.task("Tuning the backbone", steps_for(len(images))) as advance:
        tuned = tune_copy(model.module, model.temperature, loader, images.ids, advance)
    return Classifier(tuned, model.metadata, str(model.device))
