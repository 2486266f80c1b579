"""Asking for labels, recording them, and selecting those that a step may use."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from afield.adaptation.sampling import PURPOSES, draw
from afield.data.names import NO_LABELS, SEVERAL, UNSURE, name_key, tidy
from afield.data.problems import counted
from afield.errors import AfieldError, unknown_name
from afield.seeds import stream
from afield.site.images import locate, missing_files, places, sample_missing
from afield.site.store import LABELLED, NONE_OF_THESE, SKIPPED, WAITING, Sample, Store

log = logging.getLogger(__name__)

_LONGEST_NAME, _MOST_NEW_CLASSES = 100, 1000
_MOST_MISSING = 0.1  # With more files missing, a draw from the rest may not stand for the site.


class Answer(NamedTuple):
    """What was said of an image. `purpose` matters only if the site has not asked for it."""

    image: int
    status: str
    label: str | None = None
    purpose: str = "fit"


@dataclass(frozen=True, eq=False)
class LabelSet:
    """The answered images of one purpose. Every array has a row for each.

    Attributes:
        labels: The index in the model's classes, or −1 for a new class, for "none of these" and
            for a skipped image. Those keep their names and statuses in `samples`. For a
            multi-label model, a row of 1, 0 and −1 (not known).
    """

    samples: list[Sample]
    labels: np.ndarray

    @classmethod
    def of(cls, store: Store, purpose: str, classes: Sequence[str]) -> "LabelSet":
        samples = [each for each in usable(store.samples(), purpose) if each.status != WAITING]
        if store.get("multi_label"):
            marks = [_marks(each.label, classes) for each in samples]
            return cls(samples, np.array(marks, np.int64).reshape(-1, len(classes)))
        return cls(samples, np.zeros(0)).for_classes(classes)

    def for_classes(self, classes: Sequence[str]) -> "LabelSet":
        """The same answers, for a version that has learnt new classes."""
        index: dict[str | None, int] = {name: place for place, name in enumerate(classes)}
        return LabelSet(self.samples, np.array([index.get(x.label, -1) for x in self.samples], int))

    def column(self, name: str) -> np.ndarray:
        return np.array([getattr(each, name) for each in self.samples], np.int64)

    @property
    def skipped(self) -> np.ndarray:
        return np.array([each.status == SKIPPED for each in self.samples], bool)

    def take(self, mask: np.ndarray) -> "LabelSet":
        return LabelSet([self.samples[row] for row in np.flatnonzero(mask)], self.labels[mask])


def _marks(label: str | None, classes: Sequence[str]) -> list[int]:
    parts = set((label or "").split(SEVERAL))
    return [-1 if not label or UNSURE + name in parts else int(name in parts) for name in classes]


def require_purpose(purpose: str) -> None:
    if purpose not in PURPOSES:
        raise unknown_name("purpose", purpose, PURPOSES)


def usable(samples: Sequence[Sample], purpose: str) -> list[Sample]:
    """Calibration and testing need a random sample, in groups that no earlier step has used.

    Groups of two purposes become one when an image that links them is added later.
    """
    earlier = PURPOSES[: PURPOSES.index(purpose)]
    used = {each.group for each in samples if each.purpose in earlier}
    own = (each for each in samples if each.purpose == purpose and each.group not in used)
    return [each for each in own if each.random or purpose == "fit"]


def count_labels(
    samples: Sequence[Sample], purpose: str, classes: Sequence[str], multi_label: bool = False
) -> dict[str, Any]:
    """`labelled` includes `new_class` and `none_of_these`. `unused` ones are in no other count."""
    own = usable(samples, purpose)
    statuses = Counter(each.status for each in own)
    names = Counter(each.label for each in own if each.status == LABELLED)
    if multi_label:
        parts = (part for label in names.elements() for part in str(label).split(SEVERAL))
        names = Counter(part for part in parts if part != NO_LABELS and part[0] != UNSURE)
    return {
        "labelled": statuses[LABELLED] + statuses[NONE_OF_THESE],
        "classes": dict.fromkeys(classes, 0) | names,
        "new_class": names.total() - sum(names[name] for name in classes),
        "none_of_these": statuses[NONE_OF_THESE],
        "skipped": statuses[SKIPPED],
        "waiting": statuses[WAITING],
        "not_random": sum(not each.random and each.status != WAITING for each in own),
        "unused": sum(each.purpose == purpose for each in samples) - len(own),
    }


def ask(store: Store, folder: Path, count: int, purpose: str) -> dict[int, str]:
    """Draw up to `count` images and record that they were asked for. Returns their files."""
    strata, groups, known = store.population()
    purposes = store.purposes()
    rng = stream("site", store.get("seed"), purpose, int(np.sum(purposes >= 0)))
    order = draw(strata, groups, purposes, len(strata), purpose, rng)
    # What the model has seen can still teach it, but cannot measure it.
    order = np.r_[order[~known[order]], order[known[order] & (purpose == "fit")]]
    found: dict[int, str] = {}
    missing: list[int] = []
    for image in order.tolist():
        if len(found) == count:
            break
        if path := locate(store, folder, image):
            found[image] = path
            store.add_sample(image, purpose, not known[image])
            continue
        if not missing:
            gone, sampled = sample_missing(store, folder)
            if len(gone) > _MOST_MISSING * sampled:
                raise AfieldError(missing_files(gone[0], len(gone), sampled - len(gone)))
        missing.append(image)
    if missing:
        example = places(store, folder, missing[0])[0]
        log.warning("%s", missing_files(example, len(missing), len(found)))
    return found


def record(store: Store, answers: Iterable[Answer], *, random: bool = False) -> int:
    """Store answers, and return how many labels they replaced.

    An image that was not asked for takes the purpose that its group has.

    Args:
        random: Whether the images that were not asked for are a random sample all the same.
    """
    names, samples = _ClassNames(store), store.samples()
    purpose_of, displaced, replaced = {each.group: each.purpose for each in samples}, 0, 0
    latest = {each.image: (each.status, each.label) for each in samples}
    for image, status, label, wanted in answers:
        if names.multi_label and status == NONE_OF_THESE:
            status, label = LABELLED, NO_LABELS
        label = names.find(str(label)) if status == LABELLED else None
        if latest.get(image, (WAITING, None)) == (status, label):
            continue
        if image not in latest:
            group, known = store.execute(
                "SELECT group_id, known FROM images WHERE id = ?", [image]
            ).fetchone()
            purpose = purpose_of.setdefault(group, wanted)
            displaced += purpose != wanted
            store.add_sample(image, purpose, random and purpose == wanted and not known)
        store.add_label(image, status, label)
        replaced += latest.get(image, (WAITING,))[0] in (LABELLED, NONE_OF_THESE)
        latest[image] = status, label
    if displaced:
        log.warning(
            f"{counted(displaced, 'label')} went to groups that are kept for another purpose. "
            "They are stored, but do not serve the purpose that they were given for."
        )
    return replaced


def store_class(store: Store, name: str) -> str:
    """The class of this name, which is added unless the site has it in some spelling."""
    names, name = _ClassNames(store), tidy(name).strip()
    if known := names.get(name):
        return known
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise AfieldError(f"A class's name must have 1 to {_LONGEST_NAME} printable characters.")
    if name_key(name) in map(name_key, (NONE_OF_THESE, "not sure")):
        raise AfieldError(f"'{name}' is an answer of its own, and cannot be the name of a class.")
    if len(added := store.get("new_classes")) >= _MOST_NEW_CLASSES:
        raise AfieldError(f"A site can have at most {_MOST_NEW_CLASSES:,} new classes.")
    store.put("new_classes", [*added, name])
    return name


class _ClassNames:
    def __init__(self, store: Store) -> None:
        self.exact = {name: name for name in (*store.get("classes"), *store.get("new_classes"))}
        self.loose = {name_key(name): name for name in self.exact}
        self.multi_label = store.get("multi_label", False)

    def get(self, name: str) -> str | None:
        return self.exact.get(name) or self.loose.get(name_key(name))

    def find(self, label: str) -> str:
        """A label in the site's spelling. Several are put in order."""
        if not self.multi_label:
            return self._find(label)
        parts = (part.strip() for part in label.split(SEVERAL) if part.strip() != NO_LABELS)
        found = {UNSURE * x.startswith(UNSURE) + self._find(x.removeprefix(UNSURE)) for x in parts}
        return SEVERAL.join(sorted(found)) or NO_LABELS

    def _find(self, name: str) -> str:
        if found := self.get(name):
            return found
        raise AfieldError(
            f"{unknown_name('class', name, self.exact)} No label was stored. If it is a new class, "
            "add it first, with `afield site import --add-class NAME` or `Site.add_class`."
        )
