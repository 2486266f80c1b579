"""The settings of a distillation: a few of its own, and those of `train` that apply."""

from dataclasses import dataclass, fields
from typing import Any, get_type_hints

from afield.config.options import Assignments, build_section, is_unset, parse_assignments, setting
from afield.data.settings import DataSettings
from afield.errors import AfieldError, unknown_name
from afield.models.settings import DEFAULT_BACKBONE, ModelSettings
from afield.training.augmentation.settings import AugmentSettings
from afield.training.settings import OptimSettings, TrainSettings

# The student was chosen with the field suite in view. The rates and strengths were not searched.
_DEFAULTS = {
    "model.backbone": DEFAULT_BACKBONE,
    "model.pool": "token+mean",
    "train.steps": 800,
    "train.batch_size": 16,
    "optim.schedule": "cosine",
    "optim.warmup": 0.1,
    "optim.clip": 1.0,
    "optim.fresh_lr": 1e-4,
    "augment.min_area": 0.5,
    "augment.flip": 0.5,
    "augment.jitter": 0.2,
    "augment.hue": 0.05,
    "augment.grayscale": 0.0,
}
# For the students that were measured, by their names less any tag of the weights.
_BY_BACKBONE: dict[str, dict[str, Any]] = {
    DEFAULT_BACKBONE: {"model.image_size": 70, "model.tune": "attention", "train.steps": 400},
    "mobilenetv3_large_100": {
        "model.image_size": 128,
        "model.freeze_batch_norm": False,
        "optim.lr": 5e-4,
    },
}
# Of these sections, only these settings apply.
_SOME_OF = {
    "train": ("steps", "batch_size", "seed", "precision"),
    "augment": ("min_area", "flip", "turn", "jitter", "hue", "grayscale", "camera"),
}


@dataclass(frozen=True)
class DistillSettings:
    """What the student learns from."""

    views: int = setting(
        3000, "Plain and augmented images that the teacher scores", at_least=40, at_most=200_000
    )
    sources: float = setting(
        0.3, "Fraction of the views from the teacher's training data", at_least=0, at_most=0.5
    )
    feature_weight: float = setting(1.0, "Weight of the loss on features", at_least=0)
    blocks: int | None = setting(None, "Keep only so many blocks of a ViT student", at_least=1)

    @property
    def source_views(self) -> int:
        return int(self.sources * self.views)


@dataclass(frozen=True)
class Settings:
    data: DataSettings
    model: ModelSettings
    train: TrainSettings
    optim: OptimSettings
    augment: AugmentSettings
    distill: DistillSettings


def resolve(set: Assignments, flags: dict[str, Any]) -> Settings:
    """The defaults, then `set`, then the flags that are not None."""
    given = parse_assignments(set) | {key: x for key, x in flags.items() if x is not None}
    backbone = str(given.get("model.backbone", DEFAULT_BACKBONE)).partition(".")[0]
    values = _DEFAULTS | _BY_BACKBONE.get(backbone, {}) | given
    if not is_unset(given.get("model.image_size")):
        values["model.keep_aspect"] = False
    kinds = get_type_hints(Settings)
    names = {name: [each.name for each in fields(kind)] for name, kind in kinds.items()}
    known = [f"{section}.{name}" for section, own in (names | _SOME_OF).items() for name in own]
    sections: dict[str, dict[str, Any]] = {name: {} for name in kinds}
    for key, value in values.items():
        section, _, name = key.partition(".")
        if key not in known:
            if name in names.get(section, ()):
                raise AfieldError(f"Setting {key} does not apply to `distill`. Leave it out.")
            raise unknown_name("setting", key, known)
        sections[section][name] = value
    return Settings(**{x: build_section(kinds[x], x, own) for x, own in sections.items()})
