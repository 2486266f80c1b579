"""The stages of a run whose training images are all of one class: an anomaly detector.

It is a model of two classes, that one and "anomaly", whose linear head reads the novelty alone. So
whatever takes a classifier takes it, and labelled defects can refit its head.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from afield.data.images.read import UnreadableImageError
from afield.data.images.tiles import Tiling
from afield.data.loading.threads import chunks
from afield.data.names import Part, name_key
from afield.errors import AfieldError, listing
from afield.heads import Head
from afield.inference.backends.torch import Classifier
from afield.inference.extract import evaluating, scoring_order, to_input
from afield.inference.metadata import ANOMALY, anomaly_labels
from afield.inference.novelty import USUAL, FeatureStatistics
from afield.inference.pooling import TilePooling
from afield.inference.tiled import TiledImage, score_tiles, tile_progress
from afield.models.backbone import set_precision
from afield.models.classifier import ClassifierModule
from afield.models.detector import PatchBackbone, greedy_coreset, image_score
from afield.runs.fit import Fitted, Records
from afield.runs.inputs import RunInputs, choose_domains, good_class
from afield.runs.prepare import Prepared, prepare
from afield.runs.settings import Settings
from afield.runs.source_statistics import with_sources
from afield.runs.tiled import groups_of, sample_tiles, tiles_in, tiling_of
from afield.runtime.distributed import Runtime
from afield.seeds import stream
from afield.training.head import even_sample
from afield.training.selection import Validation

log = logging.getLogger(__name__)

_CORESET = 4096
_MOST_PATCHES = 150_000  # Of more images than hold so many, a sample is used.
_MOST_TILED_IMAGES = 100
_LEAST_IMAGES, _IMAGES_FOR_THRESHOLD = 5, 19
_PROJECTED_WIDTH = 64
_LEAST_DISTANCE = 1e-4  # Well above float32's error in a cosine.
_SLOPE = 4.0  # The log-odds of "anomaly" for each unit of novelty above 1.


def prepare_detector(inputs: RunInputs, settings: Settings, runtime: Runtime) -> Prepared:
    """Nothing is trained or chosen, so no image is set aside for validation."""
    good = good_class(inputs.catalogue, choose_domains(inputs.catalogue, settings.domains)[0])
    assert good is not None
    start = f"All the training images are '{good}', so the model is an anomaly detector"
    if name_key(good) == ANOMALY:
        raise AfieldError(f"{start}, which needs good images. Train on those.")
    if settings.method_name != "erm":
        raise AfieldError(f"{start}, which takes no --method. Leave it out, or add a class.")
    if settings.train.steps and "train.steps" in settings.given:
        log.warning(f"{start}. It is not fine-tuned, so --steps has no effect.")
    untrained = {"train.steps": 0, "augment.check": False, "data.validation": 0.0}
    run = prepare(inputs, settings.with_values(untrained), runtime)
    _patch_backbone(run)  # It refuses a backbone that has no patches.

    catalogue, split = run.screening.catalogue, run.split
    classes = good, ANOMALY
    labels = anomaly_labels(catalogue.labels_for(classes), classes)
    train, test = {}, {}
    for name in split.train:
        own = catalogue.indices(name)
        is_scored = catalogue.parts[own] > Part.TRAIN
        train[name], test[name] = own[~is_scored], own[is_scored]
    test = {name: each for name, each in (test | split.test).items() if len(each)}
    if only_good := [name for name, each in test.items() if not labels[each].any()]:
        log.warning(
            f"The held-out images of {listing(only_good)} are all '{good}', so they cannot measure "
            "the detector, and are not scored. `afield calibrate` can use them."
        )
    split = replace(
        split,
        train=train,
        validation={name: each[:0] for name, each in train.items()},
        test={name: each for name, each in test.items() if name not in only_good},
    )
    run = replace(
        run,
        split=split,
        loader=replace(run.loader, labels=labels),
        metadata=replace(run.metadata, classes=classes),
    )
    if (count := len(np.unique(groups_of(run, np.concatenate([*train.values()]))))) < _LEAST_IMAGES:
        raise AfieldError(f"{start}, which needs {_LEAST_IMAGES} different images, not {count}.")
    return run


def fit_detector(run: Prepared, on_records: Callable[[Records], None]) -> Fitted:
    """Choose the coreset, and scale the novelty so that 5% of new good images are above 1."""
    backbone, seed = _patch_backbone(run), run.settings.train.seed
    spec, model = backbone.spec, ClassifierModule(backbone, 2).to(run.loader.runtime.device)
    run.loader.runtime.progress.say(
        f"All the training images are '{run.metadata.classes[0]}', so this fits an anomaly "
        f"detector, on {spec.name} at {spec.image_size} pixels."
    )
    set_precision(model, "float32")
    tiling = tiling_of(run) if run.settings.tiles.size else None
    indices, pooled, patches = _features(run, model, backbone, tiling)
    rows = patches.flatten(0, -2)
    shape = rows.shape[1], _PROJECTED_WIDTH
    projection = rows.new_tensor(stream("coreset", seed).standard_normal(shape))
    chosen = greedy_coreset(rows @ projection, _CORESET)
    backbone.coreset, backbone.spec = rows[chosen], replace(spec, coreset=len(chosen))

    # An image is scored without the rows of its own group, as a new image will be.
    groups = torch.tensor(groups_of(run, indices), device=rows.device)
    owners, scores = groups[chosen // backbone.num_patches], np.zeros(len(indices))
    if tiling:
        foreign = {i: owners != group for i, group in zip(indices.tolist(), groups, strict=True)}
        pooled, scores = _worst_tiles(run, model, backbone, tiling, foreign)
    else:
        for place, (own, group) in enumerate(zip(patches, groups, strict=True)):
            cosines = (own @ backbone.coreset.T).masked_fill(owners == group, 0)
            scores[place] = image_score(1 - cosines.amax(dim=-1)[None]).item()
    if len(scores) < _IMAGES_FOR_THRESHOLD:
        log.warning(f"With only {len(scores)} images, expect more than 5% false alarms.")
    usual = max(float(np.quantile(scores, USUAL, method="weibull")), _LEAST_DISTANCE)
    backbone.usual_distance.fill_(usual)

    weight = torch.zeros(2, backbone.num_features)
    weight[1, -1] = _SLOPE
    model.head.load_state_dict({"weight": weight, "bias": torch.tensor([0, -_SLOPE])})
    statistics = FeatureStatistics.fit(np.c_[pooled, scores / usual], np.zeros(len(scores), int), 2)
    metadata = with_sources(run, replace(statistics, ends_in_novelty=True))
    if tiling:
        scorer = Head(weight[1:].numpy() / _SLOPE, np.zeros(1, np.float32))
        pooling = TilePooling(tiling, 1, scorer, background=metadata.classes[:1])
        metadata = replace(metadata, pooling=pooling)
    record = {"step": 0, "metrics": {}, "source_accuracy": {}}
    on_records(records := [record | dict.fromkeys(("validation_accuracy", "validation_loss"))])
    return Fitted(model.eval(), 0, Validation(), records, 0.0, metadata)


def _patch_backbone(run: Prepared) -> PatchBackbone:
    return PatchBackbone(run.method.backbone.network, run.method.backbone.spec)


def _features(
    run: Prepared, model: ClassifierModule, backbone: PatchBackbone, tiling: Tiling | None
) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """The indices, pooled features and patch features of the readable training images.

    With a `tiling`, there is a row for each of an even sample of their tiles.
    """
    loader, rng = run.loader, stream("detector", run.settings.train.seed)
    most = max(_MOST_PATCHES // backbone.num_patches, _IMAGES_FOR_THRESHOLD)
    count = min(most, _MOST_TILED_IMAGES) if tiling else most
    sample = np.concatenate([*even_sample(run.split.train, loader.labels, count, rng).values()])
    indices: list[int] = []
    found, size = [], scoring_order(model, 0)[1]
    batches = loader.pixels(chunks(sample.tolist(), size))
    if tiling:
        batches = sample_tiles(run, tiling, sample, max(most // len(sample), 1), size)
    with evaluating(model), loader.runtime.progress.task("Reading patches", len(sample)) as advance:
        for read, pixels in batches:
            advance(len(set(read) - set(indices[-1:])))
            indices += read
            images = to_input(pixels, backbone.spec, loader.runtime.device)
            found.append(backbone.with_patches(images))
    pooled, patches = map(torch.cat, zip(*found, strict=True))
    return np.array(indices), pooled.cpu().numpy(), patches


def _worst_tiles(
    run: Prepared,
    module: ClassifierModule,
    backbone: PatchBackbone,
    tiling: Tiling,
    foreign: dict[int, Tensor],
) -> tuple[np.ndarray, np.ndarray]:
    """The pooled feature and the score of each image's most novel tile.

    The threshold must allow for the worst of all of an image's tiles, or false alarms would add up.
    `foreign` says, by image, which rows of the coreset it is scored against.
    """
    loader, coreset, worst = run.loader, backbone.coreset, []
    model = Classifier(module, run.metadata, str(loader.runtime.device))
    tiles = tiles_in(run, np.array([*foreign]), tiling)
    with tile_progress(model, tiles, "Setting the threshold", loader.runtime.progress) as advance:
        for index, rows in foreign.items():
            backbone.coreset = coreset * rows[:, None]
            image = TiledImage(run.screening.catalogue.source(index), tiling, model.preprocessing)
            for _, found in score_tiles(model, [(index, image)], advance=advance):
                if isinstance(found, UnreadableImageError):
                    loader.reader.skip(index, found)
                else:
                    worst.append(found.features[found.features[:, -1].argmax()])
    backbone.coreset = coreset
    return np.array(worst)[:, :-1], np.array(worst)[:, -1]
