"""The stage that leaves out augmentations that would hide the classes of the sources."""

from dataclasses import replace
from typing import Any, TypedDict

from afield.runs.prepare import Prepared
from afield.training.augmentation_check import COLOUR, KINDS, harmful_changes, without
from afield.training.head import head_samples


class Choice(TypedDict):
    """Values by setting, and the reason for them in a sentence."""

    settings: dict[str, Any]
    reason: str


def choose(run: Prepared, keeps_level: bool = False) -> tuple[Prepared, list[Choice]]:
    """`keeps_level` says that the pixel values are known to tell the classes apart."""
    settings, augment, head = run.settings, run.settings.augment, run.settings.head
    if not augment.check or not (run.schedule.steps or (head.fit and head.whiten and head.views)):
        return run, []
    kinds: tuple[str, ...] = (COLOUR,) if keeps_level else ()
    # The head is fitted to the same views, so the feature cache makes the check nearly free.
    classes, seed = len(run.metadata.classes), settings.train.seed
    loader = replace(run.loader, labels=run.loader.strata)
    _, images = head_samples(run.split.train, loader.labels, classes, head, seed)
    kinds += harmful_changes(run.method, loader, images, without(augment, *kinds))
    if not kinds:
        return run, []
    values = {f"augment.{name}": value for kind in kinds for name, value in KINDS[kind].items()}
    reason = (
        f"Augmentation leaves out {' and '.join(kinds)}, because they hide what tells the classes "
        "apart in the source images. Set augment.check=false to keep them."
    )
    run.loader.runtime.progress.say(reason)
    return replace(run, settings=settings.with_values(values)), [
        Choice(settings=values, reason=reason)
    ]
