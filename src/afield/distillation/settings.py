"""The settings of a distillation."""

from dataclasses import dataclass, fields
from typing import Any, get_type_hints

from afield.config.options import Assignments, build_section, parse_assignments, setting
from afield.data.settings import DataSettings
from afield.errors import unknown_name
from afield.models.settings import ModelSettings
from afield.training.augmentation.settings import AugmentSettings
from afield.training.settings import OptimSettings, TrainSettings

STUDENT = "mobilenetv3_large_100.ra_in1k"

# Chosen with the field suite in view: see docs/results.md.
_DEFAULTS = {
    "model.backbone": STUDENT,
    "model.image_size": 160,
    "model.pool": "token+mean",
    "train.steps": 400,
    "train.batch_size": 32,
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


@dataclass(frozen=True)
class DistillSettings:
    """What the student learns from."""

    views: int = setting(
        3000, "Plain and augmented images that the teacher scores", at_least=10, at_most=10**6
    )
    sources: float = setting(
        0.3, "Fraction of the views from the teacher's own training data", at_least=0, below=1
    )
    feature_weight: float = setting(1.0, "Weight of the loss on features", at_least=0)
    logit_std: float = setting(2.0, "The temperature gives the logits this spread", above=0)
    blocks: int | None = setting(None, "Keep only so many blocks of a ViT student", at_least=1)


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
    values = _DEFAULTS | parse_assignments(set) | {k: x for k, x in flags.items() if x is not None}
    kinds = get_type_hints(Settings)
    known = [f"{name}.{each.name}" for name, kind in kinds.items() for each in fields(kind)]
    sections: dict[str, dict[str, Any]] = {name: {} for name in kinds}
    for key, value in values.items():
        if key not in known:
            raise unknown_name("setting", key, known)
        section, _, name = key.partition(".")
        sections[section][name] = value
    return Settings(**{x: build_section(kinds[x], x, own) for x, own in sections.items()})
