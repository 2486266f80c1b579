"""One range of values for all images, where stretching each alone would remove the class."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import NormalDist

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.images.channels import Channels
from afield.data.images.intensity import (
    OTHER_SCALE,
    Levels,
    MeasuredRange,
    measured_intensity,
    parse_intensity,
)
from afield.data.images.read import UnreadableImageError, read_levels
from afield.data.stores import FileStore

_PROBES = 6  # Images of a domain that show whether it has more than 8 bits.
_PER_DOMAIN, _LEAST_PER_CLASS = 120, 6
_LEAST_AUROC, _SIGNIFICANCE = 0.75, 0.01
# Stretching hardly alters a difference below this fraction of an image's own range.
_NEGLIGIBLE = 0.03


def choose_intensity(
    catalogue: Catalogue, indices: np.ndarray, intensity: str, channels: Channels = ()
) -> str:
    """The rule to store with a model that is trained on the images `indices`.

    Stretching removes two numbers from an image, its black and its white. If they tell the classes
    apart, `auto` becomes a range that all images share. If not it stays, and evens out gain.
    """
    if parse_intensity(intensity) != "auto":
        return intensity
    found: dict[int, Levels] = {}
    for domain in np.unique(catalogue.domain_ids[indices]):
        own = indices[catalogue.domain_ids[indices] == domain]
        if _levels_of(catalogue, _evenly(own, _PROBES), channels):
            found |= _levels_of(catalogue, _by_class(own, catalogue.label_ids[own]), channels)
    if not found:
        return intensity
    labels, domains = catalogue.label_ids[list(found)], catalogue.domain_ids[list(found)]
    low, high, peak = np.array(list(found.values())).T
    spread = {each: np.median((high - low)[domains == each]) for each in set(domains)}
    tolerance = _NEGLIGIBLE * np.array([spread[each] for each in domains])
    # A hot spot may be too small for the percentile.
    for white in (high, peak):
        if any(
            tells_classes_apart(x, labels, domains, tolerance) for x in (low, white, white - low)
        ):
            return measured_intensity(_ranges(low, high, white, domains))
    return intensity


def tells_classes_apart(
    values: np.ndarray, labels: np.ndarray, domains: np.ndarray, tolerance: float | np.ndarray = 0
) -> bool:
    """Whether one number per image ranks some class against the others with an AUROC of 0.75.

    It is a rank-sum test within domains, so that a domain's own offset or gain does not count.
    Values within `tolerance` of each other are tied.
    """
    classes, labels = np.unique(labels, return_inverse=True)
    if len(set(zip(domains, labels, strict=True))) == len(set(domains)):  # A class in each domain.
        domains = np.zeros(len(labels))
    lead, pairs, variance = np.zeros((3, len(classes)))
    lower, upper = values - tolerance, values + tolerance
    for domain in np.unique(domains):
        own = domains == domain
        ranked, count = np.sort(values[own]), int(own.sum())
        wins = ranked.searchsorted(lower[own]) - (count - ranked.searchsorted(upper[own], "right"))
        sizes = np.bincount(labels[own], minlength=len(classes))
        lead += np.bincount(labels[own], wins, len(classes))  # Pairs within a class cancel.
        pairs += sizes * (count - sizes)
        variance += sizes * (count - sizes) * np.sum(wins**2.0) / max(count * (count - 1), 1)
    lead = np.abs(lead)
    is_significant = lead > NormalDist().inv_cdf(1 - _SIGNIFICANCE / len(classes)) * variance**0.5
    is_perfect = (lead == pairs) & (pairs >= 9)  # All that three images of each class can show.
    return bool(np.any(is_perfect | is_significant & (lead >= (2 * _LEAST_AUROC - 1) * pairs)))


def _ranges(
    low: np.ndarray, high: np.ndarray, white: np.ndarray, domains: np.ndarray
) -> list[MeasuredRange]:
    """One range, or several if domains differ in bit depth or unit. An image takes the nearest."""
    scales: list[np.ndarray] = []
    members = [np.flatnonzero(domains == each) for each in np.unique(domains)]
    for own in sorted(members, key=lambda own: np.median(high[own])):
        is_larger = not scales or all(
            np.median(x[own]) > OTHER_SCALE * abs(np.median(x[scales[-1]]))
            for x in (high, high - low)
        )
        if is_larger and (not scales or high[own].min() > white[scales[-1]].max()):
            scales.append(own)
        else:
            scales[-1] = np.concatenate([scales[-1], own])
    ranges = []
    for own in scales:
        # One image in fifty at either end may be a faulty frame.
        black, dimmest = (np.quantile(x[own], 0.02, method="higher") for x in (low, high))
        brightest = np.quantile(white[own], 0.98, method="lower")
        ranges.append(MeasuredRange(black, brightest if brightest > black else black + 1, dimmest))
    return ranges


def _evenly(indices: np.ndarray, count: int) -> list[int]:
    return indices[np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(int)].tolist()


def _by_class(indices: np.ndarray, labels: np.ndarray) -> list[int]:
    classes = np.unique(labels)
    count = max(_PER_DOMAIN // len(classes), _LEAST_PER_CLASS)
    return [index for each in classes for index in _evenly(indices[labels == each], count)]


def _levels_of(
    catalogue: Catalogue, indices: Iterable[int], channels: Channels
) -> dict[int, Levels]:
    """The levels of those images that have more than 8 bits."""

    def measure(index: int) -> tuple[int, Levels | None]:
        with suppress(UnreadableImageError):  # Training reports it.
            return index, read_levels(catalogue.source(index), channels)
        return index, None

    with ThreadPoolExecutor(4) as pool:
        # Nothing promises that the caller's own data set is safe to use from threads.
        run = pool.map if isinstance(catalogue.store, FileStore) else map
        return {index: levels for index, levels in run(measure, indices) if levels}
