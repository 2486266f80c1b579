"""Training the student on the teacher's logits (Hinton et al., 2015) and features (FitNets)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.sizes import width_height
from afield.data.images.preprocess import Preprocessing
from afield.data.loading.reader import CatalogueReader
from afield.data.loading.threads import chunks
from afield.distillation.settings import DistillSettings, Settings
from afield.distillation.split import Split
from afield.distillation.views import Views
from afield.errors import AfieldError
from afield.heads import Head, ridge_solver
from afield.inference.backends.torch import Classifier
from afield.inference.extract import extract, scoring_order, to_input
from afield.inference.predictor import Predictor
from afield.inference.scoring import Loader
from afield.methods.contract import Batch, Method, Task, Update
from afield.models.backbone import Backbone, set_precision
from afield.models.classifier import ClassifierModule
from afield.models.create import create_backbone
from afield.runs.aspect import with_aspect
from afield.runtime.devices import choose_precision
from afield.runtime.distributed import Runtime
from afield.runtime.tensors import to_device
from afield.seeds import stream
from afield.training.batch_norm import estimate_batch_norm
from afield.training.loop import Callbacks, Trainer, TrainerSettings
from afield.training.optimizers import default_rate
from afield.training.settings import AverageSettings, HeadSettings

_LOGIT_STD = 2.0
_RIDGE_PENALTY = 1e-3  # On features of total variance 1.
_MOST_PROBED, _BATCH_NORM_BATCHES = 2000, 10


class Distillation(Method):
    """KL divergence from the teacher's softened probabilities + squared error of its features.

    The temperature gives the logits a fixed spread, since teachers differ tenfold in theirs. A
    linear map, which only training uses, takes the student's features to the teacher's.
    """

    def __init__(
        self, backbone: Backbone, views: Views, multi_label: bool, settings: DistillSettings
    ) -> None:
        super().__init__(backbone, Task(views.logits.shape[1], 1), settings)
        self.sigmoid = multi_label
        logits = views.logits - (0 if multi_label else views.logits.mean(axis=1, keepdims=True))
        self.temperature = float(np.sqrt(np.square(logits).mean()) / _LOGIT_STD) or 1.0
        features = views.features - views.features.mean(axis=0)
        self.logits = logits / self.temperature
        self.targets = features / (features.std() or 1)
        self.projection = nn.Linear(backbone.num_features, features.shape[1])

    def probe(self, features: np.ndarray, rows: np.ndarray) -> None:
        """Start both linear layers at their ridge regressions, as LP-FT does."""
        features, weights = features.astype(np.float64), np.full(len(rows), 1 / len(rows))
        penalty = _RIDGE_PENALTY * (features.var(axis=0).sum() or 1)
        for layer, targets in ((self.head, self.logits), (self.projection, self.targets)):
            zero = Head(np.zeros(layer.weight.shape), np.zeros(layer.out_features))
            head = ridge_solver(zero, features, weights, penalty)(targets[rows])
            layer.load_state_dict({name: torch.tensor(x) for name, x in vars(head).items()})

    def updates(self, batch: Batch) -> Iterator[Update]:
        features, rows = self.features(batch.images), batch.ids.numpy()
        logits, targets = (to_device(x[rows], features.device) for x in (self.logits, self.targets))
        on_logits = divergence(self.head(features), logits, self.sigmoid)
        on_features = F.mse_loss(self.projection(features), targets)
        loss = on_logits + self.settings.feature_weight * on_features
        yield Update(loss, {"logit loss": on_logits, "feature loss": on_features})

    def classifier(self) -> ClassifierModule:
        """The student alone, with logits on the teacher's scale."""
        module = ClassifierModule(self.backbone, self.task.num_classes)
        weights = {name: x * self.temperature for name, x in self.head.state_dict().items()}
        module.head.load_state_dict(weights)
        return module.eval()


def divergence(student: Tensor, teacher: Tensor, sigmoid: bool) -> Tensor:
    """The mean KL(teacher ‖ student) of logits: over classes, or of each label by itself."""
    if sigmoid:
        student, teacher = (F.pad(x.reshape(-1, 1), (1, 0)) for x in (student, teacher))
    own, target = student.log_softmax(dim=1), teacher.log_softmax(dim=1)
    return F.kl_div(own, target, reduction="batchmean", log_target=True)


class _ViewTrainer(Trainer):
    """Its batches are views that are already augmented."""

    pixels: np.ndarray

    def batches(self, steps: range) -> Iterator[Batch]:
        spec, device = self.method.backbone.spec, self.loader.runtime.device
        for step in steps:
            (rows,) = self.sampler.draw(step).values()
            images, ids = to_input(list(self.pixels[rows]), spec, device), torch.tensor(rows)
            images = images.contiguous(memory_format=torch.channels_last)
            rng = stream(self.sampler.seed, "method", step)
            yield Batch(images, ids, torch.zeros_like(ids), (len(rows),), step, rng, (0,), ids)

    def initialize(self) -> None:
        method: Any = self.method
        estimate_batch_norm(method, self.batches(range(_BATCH_NORM_BATCHES)))
        rows = stream(self.sampler.seed, "probe").permutation(len(self.pixels))[:_MOST_PROBED]
        batches = ((None, [*self.pixels[x]]) for x in chunks(rows, scoring_order(method, 0)[1]))
        found = []
        with self.progress.task("Fitting the head", len(rows)) as advance:
            for _, _, features in extract(method, batches):
                found.append(features)
                advance(len(features))
        method.probe(np.concatenate(found), rows)


def create_student(settings: Settings, teacher: Predictor) -> Backbone:
    """The pretrained backbone, cut to `distill.blocks`. An oblong teacher gives it its shape."""
    backbone = create_backbone(settings.model)
    side, (width, height) = backbone.spec.image_size, width_height(teacher.preprocessing.size)
    if settings.model.keep_aspect and width != height and isinstance(side, int):
        size = with_aspect(side, width / height, backbone.patch_size)
        backbone = create_backbone(replace(settings.model, image_size=size))
    if blocks := settings.distill.blocks:
        spec = backbone.spec
        if spec.architecture.family != "vit" or blocks > backbone.depth:
            raise AfieldError(f"distill.blocks cannot keep {blocks} blocks of {spec.name}.")
        backbone.network.blocks = backbone.network.blocks[:blocks]
        arguments = spec.architecture.arguments | {"depth": blocks}
        backbone.spec = replace(spec, architecture=replace(spec.architecture, arguments=arguments))
    if isinstance(teacher, Classifier) and settings.model.pretrained and not settings.model.weights:
        _inherit_weights(backbone, teacher.module.backbone)
    return backbone


def _inherit_weights(student: Backbone, teacher: Backbone) -> None:
    """Start from what the teacher has learnt, if it is the same network."""
    if student.spec.name != teacher.spec.name:
        return
    own, tuned = student.state_dict(), teacher.state_dict()
    # The position embeddings of another input size stay the pretrained ones.
    fitting = {name: x for name, x in tuned.items() if name in own and x.shape == own[name].shape}
    student.load_state_dict(fitting, strict=False)
    student.spec = replace(student.spec, pretraining=teacher.spec.pretraining)


def train_student(
    backbone: Backbone, views: Views, split: Split, settings: Settings, runtime: Runtime
) -> tuple[ClassifierModule, list[dict[str, Any]]]:
    """The student after the last step, and the records of its training."""
    device, multi_label = runtime.device, split.training.target.multi_label
    # The trainer takes its runtime from a loader, and reads no image through it.
    reader = CatalogueReader(split.training.catalogue, Preprocessing(backbone.spec.image_size), 1)
    loader = Loader(reader, np.zeros(len(views.pixels), int), runtime)
    method = Distillation(backbone, views, multi_label, settings.distill).to(device)
    method.to(memory_format=torch.channels_last)  # It saves MobileNet a third of its time.
    set_precision(method, choose_precision(settings.train.precision, device))
    optim = settings.optim
    if optim.lr is None:
        optim = replace(optim, lr=default_rate(backbone))
    own = TrainerSettings(
        settings.train, optim, AverageSettings(), HeadSettings(), settings.augment
    )
    trainer = _ViewTrainer(method, loader, {"views": np.arange(len(views.pixels))}, {}, own)
    trainer.pixels = views.pixels
    trainer.run(Callbacks())
    set_precision(method, "float32")
    method.to(memory_format=torch.contiguous_format)
    return method.classifier(), trainer.history.records
