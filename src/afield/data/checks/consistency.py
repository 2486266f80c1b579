"""Problems that show in the data as a whole: duplicates, leaks, and how classes are spread."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.names import NO_LABELS, Part
from afield.data.problems import Problem, counted
from afield.errors import listing

RARE_BELOW = 5
# A class is confounded with a domain that has this fraction of it, with domains weighted equally.
_REVEALING_FRACTION = 0.9


@dataclass(frozen=True)
class Duplicate(Problem):
    """`path` and `others` are the same image. Of those with one label and domain, one is named."""

    others: tuple[str, ...]


def duplicate_problems(catalogue: Catalogue, digests: np.ndarray) -> Iterator[Problem]:
    """Sets of images with the same content. A digest of 0 matches nothing."""
    for copies in _sets_of_equals(digests):
        names = [catalogue.name(index) for index in copies]
        labels = sorted(set(map(catalogue.label, copies)))
        same = f"{listing(names, 4)} are the same image"
        if len(set(names)) == 1:
            same = f"{names[0]} is listed {len(names)} times"
        firsts = np.unique(catalogue.rows[copies][["domain", "label"]], return_index=True)[1]
        others = tuple(names[place] for place in sorted(firsts)[1:] or [1])
        if len(labels) > 1:
            message = f"{same} under the labels {listing(labels)}. Keep the one that is right."
            yield Duplicate("conflicting_labels", names[0], message, others)
        if len(np.unique(catalogue.domain_ids[copies])) > 1:
            message = (
                f"{same} in different domains, which inflates the score when one of them is "
                "held out. Keep it in one domain."
            )
            yield Duplicate("duplicate_across_domains", names[0], message, others)
        elif len(labels) == 1:
            message = f"{same}, so it weighs more than the others. Keep one."
            yield Duplicate("duplicate", names[0], message, others)


def leak_problems(
    catalogue: Catalogue, digests: np.ndarray, inspected: np.ndarray
) -> Iterator[Problem]:
    """Duplicates and groups that leak across the data's own split or across domains."""
    groups = np.zeros_like(catalogue.groups)
    groups[inspected] = catalogue.groups[inspected]
    for values, relation in ((digests, "the same image"), (groups, "of one group")):
        for members in _sets_of_equals(values):
            parts = catalogue.parts[members]
            trained, scored = members[parts == Part.TRAIN], members[parts > Part.TRAIN]
            if len(trained) and len(scored):
                first, second = catalogue.name(trained[0]), catalogue.name(scored[0])
                message = (
                    f"{first} and {second} are {relation}, but the given split trains on one and "
                    "scores the other, which inflates the score. Move them to one side."
                )
                yield Problem("split_leak", second, message)
    for members in _sets_of_equals(groups):
        if catalogue.domain(members[0]) != catalogue.domain(members[-1]):
            first, second = catalogue.name(members[0]), catalogue.name(members[-1])
            message = (
                f"{first} and {second} are of one group but of different domains, which inflates "
                "the score when one is held out. If they are unrelated, rename the groups."
            )
            yield Problem("group_across_domains", second, message)


def class_problems(catalogue: Catalogue, domains: Sequence[str]) -> Iterator[Problem]:
    """Classes that are missing from a domain, rare, or typical of a single domain."""
    domains = sorted(set(domains))
    counts = catalogue.counts()[[catalogue.domains.index(domain) for domain in domains]]
    present = [c for c in np.flatnonzero(counts.sum(axis=0)) if catalogue.classes[c] != NO_LABELS]
    counts, classes = counts[:, present], [catalogue.classes[label] for label in present]
    for domain, row in zip(domains, counts, strict=True):
        if missing := [f"'{classes[label]}'" for label in np.flatnonzero(row == 0)]:
            message = (
                f"Domain '{domain}' has no images of {listing(missing)}. Classes are matched by "
                "name, so no label shifts. Add images, or check the spelling."
            )
            yield Problem("missing_class", domain, message)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    for name, column, fraction in zip(classes, counts.T, fractions.T, strict=True):
        home = domains[fraction.argmax()]
        if column.sum() < RARE_BELOW:
            message = (
                f"Class '{name}' has only {counted(column.sum(), 'image')}, too few to learn and "
                "to validate. Add images, or merge it into another class."
            )
            yield Problem("rare_class", name, message)
        if len(domains) > 1 and np.count_nonzero(column) == 1:
            message = (
                f"Only domain '{home}' has class '{name}'. A model can learn the domain's look in "
                f"place of the class, and with '{home}' held out these images count as wrong. "
                "Add images of it from other domains."
            )
            yield Problem("class_in_one_domain", name, message)
        elif len(domains) > 1 and fraction.max() >= _REVEALING_FRACTION * fraction.sum():
            message = (
                f"Class '{name}' is far more common in domain '{home}' than elsewhere, so a model "
                "can learn the domain's look in place of the class. Add images of it from others."
            )
            yield Problem("class_reveals_domain", name, message)


def untrained_classes(catalogue: Catalogue, inspected: np.ndarray) -> Iterator[Problem]:
    """Classes that the data's own split scores but never trains on."""
    is_scored = catalogue.parts[inspected] > Part.TRAIN
    trained = np.unique(catalogue.label_ids[inspected[~is_scored]])
    if len(trained) > (0 if catalogue.multi_label else 1):  # One class makes an anomaly detector.
        for label in catalogue.classes_only_in(inspected[is_scored], inspected[~is_scored]):
            name = catalogue.classes[label]
            message = (
                f"The given split has class '{name}' only among its val and test images, so it "
                "cannot be learnt. Move some of them to train, or check the spelling."
            )
            yield Problem("untrained_class", name, message)


def _sets_of_equals(values: np.ndarray) -> list[np.ndarray]:
    """The indices that share each value other than 0, where several do, in order."""
    order = np.argsort(values, kind="stable")
    distinct, starts, sizes = np.unique(values[order], return_index=True, return_counts=True)
    shared = np.flatnonzero((sizes > 1) & (distinct != 0))
    sets = [order[starts[i] : starts[i] + sizes[i]] for i in shared]
    return sorted(sets, key=lambda members: members[0])
