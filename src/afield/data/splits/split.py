"""Splitting the domains into training, validation and test images."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.checks.screening import Screening
from afield.data.names import Part
from afield.data.problems import Problem, counted
from afield.data.settings import DataSettings
from afield.data.similarity.groups import components, pairs_of_equals
from afield.data.splits.official import is_pacs, is_vlcs, pacs_parts
from afield.data.splits.stratified import set_aside
from afield.errors import AfieldError, listing
from afield.seeds import derive_seed, domainbed_seed

logger = logging.getLogger(__name__)

_VLCS_TEST_FRACTION = 0.3
_VLCS_VALIDATION_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Split:
    """Sorted indices into a screening's catalogue, by domain.

    A source is divided into `train` and `validation`; its own test part, if any, is left out.
    A held-out domain is divided into `test` and `reserved`, which is not scored.
    `groups` has a number per image of the catalogue. Source images that share one are to stay
    together in any further split.
    """

    train: dict[str, np.ndarray]
    validation: dict[str, np.ndarray]
    test: dict[str, np.ndarray]
    reserved: dict[str, np.ndarray]
    groups: np.ndarray


def split_data(
    screening: Screening,
    sources: Sequence[str],
    holdout: Sequence[str],
    settings: DataSettings,
    seed: int,
) -> Split:
    """Split screened domains. Held-out domains never affect the sources' split."""
    catalogue = screening.catalogue
    if both := sorted(set(sources) & set(holdout)):
        raise AfieldError(f"{listing(both)} cannot be both a source and held out. Choose one.")
    if not screening.digests[catalogue.indices_of([*sources, *holdout])].all():
        raise ValueError("Screen every domain that is to be split.")
    groups = np.arange(len(catalogue))
    if settings.split == "domainbed":
        parts = _domainbed_parts(screening, sources, holdout, settings.validation, seed)
    else:
        is_published = settings.split == "official" and (
            is_pacs(catalogue, sources) or is_vlcs(catalogue, sources)
        )
        if settings.links_near_duplicates and not is_published:
            screening = screening.with_near_duplicates_linked(sources)
            groups = group_ids(screening, catalogue.indices_of(sources))
        parts = _stratified_parts(screening, sources, holdout, settings, seed)

    def having(part: Part, domains: Sequence[str]) -> dict[str, np.ndarray]:
        members = {domain: catalogue.indices(domain) for domain in domains}
        return {domain: indices[parts[indices] == part] for domain, indices in members.items()}

    split = Split(
        train=having(Part.TRAIN, sources),
        validation=having(Part.VALIDATION, sources),
        test=having(Part.TEST, holdout),
        reserved=having(Part.NONE, holdout),
        groups=groups,
    )
    for domain, indices in split.train.items():
        if not len(indices):
            raise AfieldError(
                f"The data's own split gives domain '{domain}' no training images. Hold it out, "
                "name the other domains as the sources, or mark some of its images as train."
            )
        if settings.validation and not len(split.validation[domain]):
            logger.warning(
                "Domain '%s' has no validation images: each class keeps one for training, and "
                "groups and duplicates stay together. Add images, or use finer groups.",
                domain,
            )
    _warn_of_unseen_classes(catalogue, sources, split)
    return split


def group_ids(screening: Screening, among: np.ndarray) -> np.ndarray:
    """Per image of the catalogue a number, equal for those `among` with a group or digest alike."""
    keys = screening.catalogue.groups[among], screening.digests[among]
    return components(len(screening.catalogue), *(among[pairs_of_equals(key)] for key in keys))


def domainbed_order(size: int, trial_seed: int, environment: int) -> np.ndarray:
    """DomainBed's shuffle of a domain's images. Its *out* part is the start of it."""
    seed = domainbed_seed(int(trial_seed), int(environment))
    return np.random.RandomState(seed).permutation(size)


def split_leaks(screening: Screening, split: Split) -> Iterator[Problem]:
    """Near-duplicates of training images among those that are scored: a problem per domain.

    They remain across domains, and in a split that the data or a paper prescribes.
    """
    catalogue = screening.catalogue
    trained = np.concatenate(list(split.train.values()))
    for parts, kind in ((split.validation, "validation"), (split.test, "held-out")):
        pairs = screening.near_duplicates([*split.train, *parts])
        # Identical files have been reported already.
        pairs = pairs[np.not_equal(*screening.digests[pairs.T])]
        pairs = np.concatenate([pairs, pairs[:, ::-1]])
        for domain, indices in parts.items():
            leaks = pairs[np.isin(pairs[:, 0], indices) & np.isin(pairs[:, 1], trained)]
            if len(leaks):
                scored, other = map(catalogue.name, leaks[0])
                message = (
                    f"The training images have near-duplicates of {len(set(leaks[:, 0])):,} of the "
                    f"{counted(len(indices), f'{kind} image')} of '{domain}', which inflates that "
                    f"score: {other} of {scored}, for one. `afield check --deep` shows them all."
                )
                yield Problem("near_duplicate_leak", scored, message)


def with_in_domain_test(split: Split) -> Split:
    """Half of each source's validation images become its test images."""
    validation, test = {}, {}
    for domain, indices in split.validation.items():
        # Indices run class by class, so every other group makes two like halves.
        firsts, group_of = np.unique(split.groups[indices], True, True)[1:]
        is_test = np.argsort(np.argsort(firsts))[group_of] % 2 == 1
        validation[domain], test[domain] = indices[~is_test], indices[is_test]
    return replace(split, validation=validation, test=split.test | test)


def _domainbed_parts(
    screening: Screening, sources: Sequence[str], holdout: Sequence[str], fraction: float, seed: int
) -> np.ndarray:
    # DomainBed counts unreadable files too, so they are dropped after the shuffle.
    listed = screening.listed
    parts = np.zeros(len(listed), np.int8)
    for domain in [*sources, *holdout]:
        indices = listed.indices(domain)
        shuffled = indices[domainbed_order(len(indices), seed, listed.domains.index(domain))]
        out, kept = np.split(shuffled, [int(len(indices) * fraction)])
        if np.isin(kept, screening.unreadable).all():
            out, kept = kept, out
        if domain in sources:
            parts[kept], parts[out] = Part.TRAIN, Part.VALIDATION
        else:
            parts[kept] = Part.TEST
    return np.delete(parts, screening.unreadable)


def _stratified_parts(
    screening: Screening,
    sources: Sequence[str],
    holdout: Sequence[str],
    settings: DataSettings,
    seed: int,
) -> np.ndarray:
    catalogue = screening.catalogue
    parts = catalogue.parts.copy()
    fraction, cap = settings.validation, settings.max_validation
    if settings.split == "official":
        cap = None
        ungiven = [name for name in sources if not parts[catalogue.indices(name)].any()]
        if ungiven and (settings.lists or is_pacs(catalogue, sources)):
            for domain in ungiven:
                parts[catalogue.indices(domain)] = pacs_parts(catalogue, domain, settings.lists)
        elif is_vlcs(catalogue, sources):
            fraction = _VLCS_VALIDATION_FRACTION
            for domains in (ungiven, *([domain] for domain in holdout)):
                pool = catalogue.indices_of(domains)
                if not parts[pool].any():
                    test_seed = derive_seed("test", seed)
                    parts[set_aside(screening, pool, _VLCS_TEST_FRACTION, test_seed)] = Part.TEST

    in_sources = catalogue.indices_of(sources)
    parts[in_sources[parts[in_sources] == Part.NONE]] = Part.TRAIN
    train, aside = (in_sources[parts[in_sources] == part] for part in (Part.TRAIN, Part.VALIDATION))
    is_settled = np.isin(catalogue.domain_ids[train], catalogue.domain_ids[aside])
    pool, staying = train[~is_settled], train[is_settled]
    chosen = set_aside(screening, pool, fraction, seed, cap=cap, staying=staying, aside=aside)
    parts[chosen] = Part.VALIDATION

    for domain in holdout:
        indices = catalogue.indices(domain)
        is_test = parts[indices] == Part.TEST
        parts[indices] = np.where(is_test | ~is_test.any(), Part.TEST, Part.NONE)
    return parts


def _warn_of_unseen_classes(catalogue: Catalogue, sources: Sequence[str], split: Split) -> None:
    if len(catalogue.classes_of(sources)) == 1 and not catalogue.multi_label:
        return  # To an anomaly detector, the other classes are anomalies.
    for domain, indices in split.test.items():
        labels = catalogue.label_ids[indices]
        lacking = catalogue.classes_only_in(indices, catalogue.indices_of(sources))
        names = listing(f"'{catalogue.classes[label]}'" for label in lacking)
        if len(lacking) and catalogue.multi_label:
            logger.warning("No source has %s, so the scores of '%s' leave it out.", names, domain)
        elif len(unseen := labels[np.isin(labels, lacking)]):
            logger.warning(
                "No source has %s, so %s of the %s in held-out '%s' count as wrong. "
                "Add these classes to a source, or remove them.",
                names,
                f"{len(unseen):,}",
                counted(len(labels), "image"),
                domain,
            )
