"""What a learning method is, and what it is given.

A method states losses. The trainer owns optimizers, precision, backward passes, averaging and
resuming. All of a method's state must be in parameters and buffers, and all of its randomness must
come from `batch.rng` or torch's generator; it then resumes exactly.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.methods.gradients import with_gradients
from afield.models.backbone import Backbone
from afield.models.classifier import ClassifierModule

MAIN = "main"


@dataclass(frozen=True)
class Task:
    """What a method may know of its run.

    Attributes:
        steps: The length of the run.
        num_images: The training images of all sources together.
    """

    num_classes: int
    num_domains: int
    batch_size: int = 32
    lr: float = 5e-5
    weight_decay: float = 0.0
    steps: int = 1
    num_images: int = 1


@dataclass(frozen=True)
class Needs:
    """What a method cannot work without. A run that lacks it is refused at the start.

    Attributes:
        sources: The least number of source domains in a step.
        batch_size: The least number of images per domain.
        by_domain: Every step has equally many images of each of its domains (no pooling).
        class_token: The backbone has a class token after every block.
        second_order: The loss holds gradients, taken with `create_graph=True`. Attention is then
            not fused, and the run is not in float16 unless asked.
        activations: The backbone has stages or blocks that `methods.activations` can find.
        max_sources: The most source domains of the run, for a method whose size grows with them.
    """

    sources: int = 1
    batch_size: int = 1
    by_domain: bool = False
    class_token: bool = False
    second_order: bool = False
    activations: bool = False
    max_sources: int | None = None


@dataclass(frozen=True)
class Batch:
    """One step's images, domain after domain.

    Attributes:
        images: Normalised, batch × 3 × height × width.
        labels: The class of each image. For multi-label data, a row of 1, 0 and −1 (not known).
        domains: The source of each image, from 0 to `task.num_domains` − 1.
        sizes: How many images each domain of this step has. With many sources, a step has some.
        step: Counted from 0.
        rng: The method's own random stream for this step.
        sources: The source that each domain of this step is.
        ids: Which training image each is, from 0 to `task.num_images` − 1.
    """

    images: Tensor
    labels: Tensor
    domains: Tensor
    sizes: tuple[int, ...]
    step: int
    rng: np.random.Generator
    sources: tuple[int, ...]
    ids: Tensor

    def by_domain(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """For each domain of this step, its rows of each tensor."""
        return list(zip(*(tensor.split(self.sizes) for tensor in tensors), strict=True))

    def loss(self, logits: Tensor) -> Tensor:
        """The cross-entropy of the whole batch."""
        return _cross_entropy(logits, self.labels)

    def losses_by_domain(self, logits: Tensor) -> Tensor:
        """The cross-entropy of each domain of this step."""
        parts = self.by_domain(logits, self.labels)
        return torch.stack([_cross_entropy(own, labels) for own, labels in parts])

    def present_domains(self) -> Tensor:
        """`sources` as a tensor on the device."""
        return torch.stack([domains[0] for (domains,) in self.by_domain(self.domains)])


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    if labels.ndim == 1:
        return F.cross_entropy(logits, labels)
    # Over all cells, known or not, so that it stays a mean over images.
    return F.binary_cross_entropy_with_logits(
        logits.float(), (labels == 1).float(), (labels >= 0).float()
    )


@dataclass(frozen=True)
class Update:
    """A loss to minimise. The trainer has applied it by the time the generator goes on.

    Attributes:
        loss: A scalar.
        metrics: Scalars for the records. By default `loss` is recorded under that name.
        moves: The parameter group, or groups, that move. No other parameter gets a gradient.
        accumulate: Only add to the group's gradient, for a later update of this step to apply.
        reset_optimizer: Forget the group's optimizer state first.
    """

    loss: Tensor
    metrics: Mapping[str, Tensor | float] | None = None
    moves: str | tuple[str, ...] = MAIN
    accumulate: bool = False
    reset_optimizer: bool = False

    @classmethod
    def from_gradients(
        cls, loss: Tensor, gradients: Mapping[Tensor, Tensor], **options: Any
    ) -> "Update":
        """An update that gives each parameter the stated gradient. `loss` is only recorded."""
        return cls(with_gradients(loss, gradients), **options)


class TrainingImages(Protocol):
    """All training images of the sources, without augmentation."""

    steps_per_epoch: int

    def map(self, function: Callable[[Tensor], Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the readable images, and the row that `function` gives for each.

        It is called on batches of normalised images, in evaluation mode and without gradients.
        """


@dataclass(frozen=True)
class Group:
    """Modules that share an optimizer. What is None comes from the `optim` settings.

    Attributes:
        plain_sgd: Take steps of SGD without momentum, whatever the run's optimizer.
    """

    modules: Sequence[nn.Module]
    lr: float | None = None
    weight_decay: float | None = None
    betas: tuple[float, float] | None = None
    plain_sgd: bool = False


class Method(ClassifierModule):
    """A loss, with what it needs in training. Subclass this and write `updates`.

    Unless it overrides `features` or `forward`, only the backbone and the head outlive training.
    """

    @dataclass(frozen=True)
    class Settings:
        """The `method` section of the settings: fields made by `afield.setting`."""

    needs: ClassVar[Needs] = Needs()
    # Whether `updates` can learn several labels an image, as it can if it reads them only through
    # `batch.loss` and `batch.losses_by_domain`. A subclass with other `updates` says so anew.
    multi_label: ClassVar[bool] = False
    # Modules and buffers that the saved model does without. Only methods that override
    # `features` or `forward` need list them: the others are saved as backbone and head.
    training_only: ClassVar[tuple[str, ...]] = ()
    # Other settings that the method prefers. Config files and flags overrule them.
    prefers: ClassVar[Mapping[str, Any]] = {}
    # The same, but only under the recipe "domainbed".
    prefers_in_domainbed: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        """Make the method's `Settings` a frozen dataclass, unless it is declared as one."""
        super().__init_subclass__(**options)
        if "updates" in vars(cls):
            cls.multi_label = vars(cls).get("multi_label", False)
        if "__dataclass_fields__" not in vars(cls.Settings):
            dataclass(frozen=True)(cls.Settings)

    def __init__(self, backbone: Backbone, task: Task, settings: Any = None) -> None:
        self.task = task
        self.settings: Any = self.Settings() if settings is None else settings
        super().__init__(backbone, task.num_classes)
        self.setup()

    def setup(self) -> None:
        """Add the method's own modules and buffers."""

    def is_separable(self) -> bool:
        """Whether a step is one update of a mean over images, so that micro-batches add up."""
        return False

    def phases(self) -> Sequence[int]:
        """The steps at which a new phase of training begins.

        Each phase has the whole learning-rate schedule. Only the last one's weights are averaged,
        and only they can be selected.
        """
        return ()

    def before_step(self, step: int, images: TrainingImages) -> None:
        """Prepare for a step, with all the training images at hand."""

    def groups(self) -> Mapping[str, Group]:
        """The parameter groups that updates name. They may overlap."""
        return {MAIN: Group([self])}

    def updates(self, batch: Batch) -> Iterator[Update]:
        """Yield the losses of one step."""
        raise NotImplementedError
