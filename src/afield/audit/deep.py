"""`check --deep`: near-duplicates, likely wrong labels and shortcuts, as problems."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from afield.audit.labels import suspect_labels
from afield.audit.shortcuts import CUES, find_shortcut, measure_cues
from afield.data.catalogue import Catalogue
from afield.data.checks.screening import Screening
from afield.data.names import Part
from afield.data.problems import Problem
from afield.data.similarity.alignment import likeness
from afield.data.similarity.fingerprints import thumbnail
from afield.data.similarity.groups import linked_digests, near_duplicate_pairs
from afield.data.similarity.near_duplicates import aligned_pairs, strata_of
from afield.errors import listing
from afield.inference.features import FeatureTable, extract_features
from afield.inference.image_set import ImageSet
from afield.inference.predictor import Predictor

log = logging.getLogger(__name__)

_EXAMPLES_PER_CLASS, _CLASSES_SHOWN = 4, 3
_ADVICE = {
    "size": "Resolution leaves traces after resizing, so collect every class at the same sizes.",
    "brightness": "If that comes from the lighting or the scanner, vary it within each class.",
    "border": "If that comes from backgrounds or frames, crop them or vary them in each class.",
}


@dataclass(frozen=True)
class NearDuplicate(Problem):
    """`path` shows the same picture as `other`. `across` has any of split, domain and class."""

    other: str
    likeness: float
    across: list[str]


@dataclass(frozen=True)
class SuspectLabel(Problem):
    """`path` has the class `label`, which is wrong with `probability`, and looks `suggested`."""

    label: str
    suggested: str
    probability: float


@dataclass(frozen=True)
class ShortcutProblem(Problem):
    """`cue` gives `classes` away in the domain `path`; in the data as a whole, if that is empty."""

    cue: str
    classes: list[str]
    accuracy: float
    chance: float


class Finding(NamedTuple):
    """A problem, and the images that show it."""

    problem: Problem
    images: list[int]


def deep_findings(screening: Screening, model: Predictor, progress: bool) -> list[Finding]:
    """The findings of each kind, the gravest first."""
    catalogue, digests = screening.catalogue, screening.digests
    images = ImageSet(catalogue, np.arange(len(catalogue)), max_unreadable=0)
    extras = {"thumbnails": lambda image, _: thumbnail(image), "cues": measure_cues}
    table = extract_features(model, images, extras=extras, progress=progress)
    thumbnails = table.extras["thumbnails"]
    aligned = aligned_pairs(thumbnails, digests, table.features)
    pairs = near_duplicate_pairs(table.fingerprints, strata_of(catalogue), aligned)
    # Identical files are reported as such, so only the first of them is shown here.
    pairs = pairs[np.isin(pairs, np.unique(digests, return_index=True)[1]).all(axis=1)]
    groups = linked_digests(digests, pairs)
    return [
        *_near_duplicates(catalogue, pairs, likeness(thumbnails, pairs)),
        *_suspects(catalogue, table, groups),
        *_shortcuts(catalogue, table, groups),
    ]


def _near_duplicates(
    catalogue: Catalogue, pairs: np.ndarray, scores: np.ndarray
) -> Iterator[Finding]:
    parts = np.maximum(catalogue.parts, Part.TRAIN)
    columns = {"split": parts, "domain": catalogue.domain_ids, "class": catalogue.label_ids}
    found = [
        ([name for name, ids in columns.items() if ids[first] != ids[second]], score, first, second)
        for (first, second), score in zip(pairs.tolist(), scores, strict=True)
    ]
    named: set[int] = set()
    for across, score, first, second in sorted(found, key=lambda each: (not each[0], -each[1])):
        if {first, second} <= named and not across:  # Ten copies need not make 45 problems.
            continue
        named |= {first, second}
        path, other = catalogue.name(second), catalogue.name(first)
        message = f"{path} and {other} show nearly the same picture{_harm(across)}"
        problem = NearDuplicate(
            "near_duplicate", path, message, other, round(float(score), 3), across
        )
        yield Finding(problem, [first, second])


def _harm(across: list[str]) -> str:
    if "class" in across:
        return " under different labels. Keep the one that is right."
    if "split" in across:
        return " in different parts of the given split, which inflates the score. Keep one."
    if "domain" in across:
        return " in different domains, which inflates the score when one is held out. Keep one."
    return ", so it weighs more than the others. Keep one."


def _suspects(catalogue: Catalogue, table: FeatureTable, groups: np.ndarray) -> Iterator[Finding]:
    if catalogue.multi_label:
        log.warning("Wrong labels are not looked for in multi-label data.")
        return
    labels = catalogue.label_ids
    for suspect in suspect_labels(table.features, labels, catalogue.domain_ids, groups):
        path, probability = catalogue.name(suspect.position), suspect.probability
        label = catalogue.classes[labels[suspect.position]]
        suggested = catalogue.classes[suspect.suggested]
        message = (
            f"{path} is labelled '{label}', but looks like '{suggested}' to a classifier trained "
            "on the other images. Look at it, and correct the label if it is wrong."
        )
        problem = SuspectLabel(
            "suspect_label", path, message, label, suggested, round(probability, 4)
        )
        yield Finding(problem, [suspect.position])


def _shortcuts(catalogue: Catalogue, table: FeatureTable, groups: np.ndarray) -> Iterator[Finding]:
    """Each cue in the data as a whole; where it says nothing there, in each domain."""
    order = np.argsort(catalogue.domain_ids, kind="stable")
    domains = np.split(order, np.flatnonzero(np.diff(catalogue.domain_ids[order])) + 1)
    for cue, columns in CUES.items():
        values = table.extras["cues"][:, columns]
        if finding := _shortcut(catalogue, "", order, cue, values, groups):
            yield finding
        elif len(domains) > 1:
            for indices in domains:
                domain = catalogue.domain(indices[0])
                if finding := _shortcut(catalogue, domain, indices, cue, values, groups):
                    yield finding


def _shortcut(
    catalogue: Catalogue,
    domain: str,
    indices: np.ndarray,
    cue: str,
    values: np.ndarray,
    groups: np.ndarray,
) -> Finding | None:
    labels = catalogue.label_ids[indices]
    if not (found := find_shortcut(values[indices], labels, groups[indices])):
        return None
    names = [catalogue.classes[label] for label in found.classes]
    where = f"In domain '{domain}', the" if domain else "The"
    message = (
        f"{where} {cue} of an image alone tells {listing(map(repr, names), 5)} from the other "
        f"classes: {found.accuracy:.0%} balanced accuracy over all classes, where guessing gives "
        f"{found.chance:.0%}. A model may learn that, and fail elsewhere. {_ADVICE[cue]}"
    )
    shown = list(dict.fromkeys([*found.classes[: _CLASSES_SHOWN - 1], *np.unique(labels).tolist()]))
    examples = []
    for members in (indices[labels == label] for label in shown[:_CLASSES_SHOWN]):
        spread = np.linspace(0, len(members) - 1, _EXAMPLES_PER_CLASS, dtype=int)
        examples += members[np.unique(spread)].tolist()
    accuracy = round(float(found.accuracy), 4)
    problem = ShortcutProblem("shortcut", domain, message, cue, names, accuracy, found.chance)
    return Finding(problem, examples)
