"""What an int8 file must show before it is written: float32's labels, class by class, and speed."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from afield.errors import listing
from afield.inference.backends.onnx import OnnxClassifier
from afield.inference.predictor import Input, Predictor
from afield.progress import Progress
from afield.runtime.clock import thread_clock

log = logging.getLogger(__name__)

# Of the mean over images, since one image near a boundary may move far.
_TOLERANCE_PROBABILITY = 0.05
_TOLERANCE_NOVELTY = 0.2
_TOLERANCE_LOST, _SIGNIFICANCE = 0.05, 0.05
_LEAST_IMAGES = 20  # Of fewer, one image is over the tolerance.
_LEAST_SPEEDUP = 1.1
_LEAST_BYTES = 10**6  # A smaller model's time is mostly that of the call.
_ROUNDS = 12


@dataclass(frozen=True)
class ClassAgreement:
    """How int8 treats one class on the images of one place.

    Attributes:
        images: How many float32 gives this label.
        lost: How many of those int8 does not give it.
        gained: How many others int8 gives it.
    """

    place: str
    label: str
    images: int
    lost: int
    gained: int


class Comparison(NamedTuple):
    """The largest difference of a probability, and the fraction of equal labels, on `images`."""

    difference: float
    same_label: float
    images: int
    by_class: list[ClassAgreement]
    faults: list[str]


class _Answers(NamedTuple):
    probabilities: np.ndarray
    given: np.ndarray  # Images × classes: whether each has the label.
    novelty: np.ndarray | None


def compare(
    rounded: Predictor,
    exact: Predictor,
    places: Mapping[str, Sequence[Input]],
    progress: Progress,
) -> Comparison:
    """Compare the two on preprocessed images. No true label is needed."""
    differences, same, rows, faults, rises = [], [], [], [], [0.0]
    for place, images in places.items():
        new, old = (
            _answers(model, images, f"Scoring {place} in {model.precision}", progress)
            for model in (rounded, exact)
        )
        differences.append(np.abs(new.probabilities - old.probabilities).max(axis=1))
        same.append((new.given == old.given).all(axis=1))
        counts = np.sum([old.given, old.given & ~new.given, new.given & ~old.given], axis=1)
        for name, row in zip(exact.classes, counts.T.tolist(), strict=True):
            rows.append(ClassAgreement(place, name, *row))
        if not (mean := differences[-1].mean()) <= _TOLERANCE_PROBABILITY:
            faults.append(
                f"On {place}, its probabilities differ from float32's by {mean:.3f} on average, "
                f"over the limit of {_TOLERANCE_PROBABILITY}."
            )
        if new.novelty is not None and old.novelty is not None:
            rises.append(float(np.median(new.novelty - old.novelty)))
    if max(rises) > _TOLERANCE_NOVELTY:
        log.warning(
            f"In int8, novelty rises by {max(rises):.2f}, so familiar images may look shifted. "
            "Where that matters, export without --int8."
        )
    largest, equal = float(np.concatenate(differences).max()), np.concatenate(same)
    return Comparison(largest, float(equal.mean()), len(equal), rows, judge(rows) + faults)


def judge(rows: Sequence[ClassAgreement]) -> list[str]:
    """Name the classes that lose more of their images than is tolerated, beyond chance.

    It is a one-sided binomial test for each row, with Bonferroni's correction.
    """
    level = _SIGNIFICANCE / max(1, sum(each.images > 0 for each in rows))
    failed = [x for x in rows if binom.sf(x.lost - 1, x.images, _TOLERANCE_LOST) < level]
    if not failed:
        return []
    failed.sort(key=lambda each: -each.lost / each.images)
    return [f"It changes the label of {_losses(failed)}, where the limit is {_TOLERANCE_LOST:.0%}."]


def warn_of_weak_evidence(rows: Sequence[ClassAgreement]) -> None:
    """For a file that has passed: what these images were too few to settle."""
    if over := [x for x in rows if x.lost > max(1, _TOLERANCE_LOST * x.images)]:
        log.warning(
            f"int8 changes the label of {_losses(over)}. That is over {_TOLERANCE_LOST:.0%}, but "
            "could be chance. More --images would settle it."
        )
    totals: dict[str, int] = {}
    for each in rows:
        totals[each.label] = totals.get(each.label, 0) + each.images
    if rare := [name for name, total in totals.items() if total < _LEAST_IMAGES]:
        log.warning(
            f"Fewer than {_LEAST_IMAGES} of the images are predicted as {listing(rare)}, which is "
            "too few to check int8 on. Pass more with --images."
        )


def seconds_per_image(files: Sequence[bytes], image: np.ndarray) -> list[float]:
    """The least CPU time of each file on one thread. In turns, so that load slows them alike."""
    models = [OnnxClassifier(content, threads=1) for content in files]
    times = np.zeros((_ROUNDS, len(models)))
    for place in np.ndindex(times.shape):
        began = thread_clock()
        models[place[1]].run(["logits"], [image])
        times[place] = thread_clock() - began
    return times.min(axis=0).tolist()


def judge_speed(rounded: float, exact: float, size: int) -> list[str]:
    """From each file's seconds for an image, and the float32 file's bytes."""
    if size < _LEAST_BYTES or exact >= _LEAST_SPEEDUP * rounded:
        return []
    return [
        f"It is no faster on this CPU: {1000 * rounded:.1f} ms an image, and "
        f"{1000 * exact:.1f} ms in float32."
    ]


def _answers(model: Predictor, images: Sequence[Input], title: str, progress: Progress) -> _Answers:
    outputs = []
    with progress.task(title, len(images)) as advance:
        for output in model.score(images):
            outputs.append(output)
            advance(1)
    logits, target = np.array([each.logits for each in outputs]), model.target
    if (given := target.present(logits)) is None:
        given = target.predict(logits)[:, None] == np.arange(len(model.classes))
    novelty = model.metadata.novelty(np.array([each.features for each in outputs]))
    return _Answers(target.probabilities(logits), given, novelty)


def _losses(rows: Sequence[ClassAgreement]) -> str:
    return listing(
        (f"{x.lost} of the {x.images} images of {x.label} at {x.place}" for x in rows), limit=4
    )
