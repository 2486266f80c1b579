"""Plain and augmented views of the images, with the teacher's outputs for each.

The teacher costs more than the student, so it scores each view once and the student sees it often.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from afield.config.sizes import ImageSize, height_width, size_of, width_height
from afield.data.images.preprocess import resize
from afield.data.loading.reader import CatalogueReader
from afield.data.loading.sampling import Sampler
from afield.data.loading.threads import chunks
from afield.distillation.settings import Settings
from afield.distillation.split import Split, strata_of
from afield.inference.features import FeatureTable
from afield.inference.predictor import Predictor
from afield.inference.scoring import Loader
from afield.models.spec import Architecture, BackboneSpec
from afield.runtime.distributed import Runtime
from afield.training.loader import training_batches

_CACHE_GB = 1


@dataclass(frozen=True, eq=False)
class Views:
    """A row for each view: its bytes at the student's size, and the teacher's outputs."""

    pixels: np.ndarray
    logits: np.ndarray
    features: np.ndarray


def score_views(
    teacher: Predictor,
    split: Split,
    size: ImageSize,
    settings: Settings,
    runtime: Runtime,
) -> Views:
    """Each image as it is, and augmented views, in which the teacher's rarer classes recur more."""
    tables = [(split.training, settings.distill.views)]
    if split.sources:
        count = settings.distill.source_views
        tables = [(split.training, settings.distill.views - count), (split.sources, count)]
    total = sum(max(count, len(table)) for table, count in tables)
    views = Views(
        np.empty((total, *height_width(size), 3), np.uint8),
        np.empty((total, len(teacher.classes)), np.float32),
        np.empty((total, teacher.num_features), np.float32),
    )
    done = 0
    with runtime.progress.task("Scoring views with the teacher", total) as advance:
        for table, count in tables:
            for batch in _scored(teacher, table, count, size, settings, runtime):
                rows = slice(done, done := done + len(batch[0]))
                views.pixels[rows], views.logits[rows], views.features[rows] = batch
                advance(len(batch[0]))
    return Views(views.pixels[:done], views.logits[:done], views.features[:done])


def _scored(
    teacher: Predictor,
    table: FeatureTable,
    count: int,
    size: ImageSize,
    settings: Settings,
    runtime: Runtime,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    own_size, batch_size = teacher.preprocessing.size, teacher.scoring_order(0)[1]
    classes, rows = np.zeros((2, len(table.catalogue)), int)
    classes[table.ids], rows[table.ids] = strata_of(table), np.arange(len(table))

    def loader_at(size: ImageSize) -> Loader:
        preprocessing = teacher.metadata.preprocessing(size)
        return Loader(
            CatalogueReader(table.catalogue, preprocessing, 1, _CACHE_GB), classes, runtime
        )

    for read, pixels in loader_at(size).pixels(chunks(table.ids.tolist(), batch_size)):
        yield np.array(pixels), table.logits[rows[read]], table.features[rows[read]]

    def augmented(wanted: int) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        larger = size_of(*map(max, width_height(size), width_height(own_size)))
        unscaled = BackboneSpec("", Architecture(""), larger, (0, 0, 0), (1 / 255,) * 3)
        sampler = Sampler([table.ids], "balanced", batch_size, 1, settings.train.seed, classes)
        steps = range(-(-wanted // batch_size))
        for batch in training_batches(
            loader_at(larger), unscaled, sampler, steps, settings.augment
        ):
            images = batch.images[: wanted - batch.step * batch_size].round().clamp(0, 255).byte()
            whole = [*map(Image.fromarray, images.permute(0, 2, 3, 1).contiguous().cpu().numpy())]
            small, large = ([np.asarray(resize(x, n)) for x in whole] for n in (size, own_size))
            yield np.array(small), large

    yield from teacher.extract(augmented(count - len(table)), cached=True)
