"""Stratified splitting by class that keeps groups and duplicates together."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from afield.data.checks.screening import Screening
from afield.data.similarity.groups import linked_digests, pairs_of_equals
from afield.data.similarity.near_duplicates import strata_of
from afield.seeds import derive_seed


def set_aside(
    screening: Screening,
    pool: np.ndarray,
    fraction: float,
    seed: int,
    *,
    cap: int | None = None,
    staying: np.ndarray | None = None,
    aside: np.ndarray | None = None,
) -> np.ndarray:
    """Choose `fraction` of each domain's images in `pool`, at most `cap`, class by class.

    A group (images linked by a group's name or by one digest) goes whole or not at all, and every
    class of every domain keeps an image. `staying` and `aside` are images outside the pool whose
    side is settled; their groups follow them. No other image has any bearing on the result.
    """
    nothing = np.arange(0)
    if not len(pool):
        return nothing
    staying, aside = (nothing if given is None else given for given in (staying, aside))
    ranks = _group_ranks(screening, np.concatenate([pool, staying, aside]), seed)
    ranks, ranks_staying, ranks_aside = np.split(ranks, [len(pool), len(pool) + len(staying)])
    must_stay, must_go = set(ranks_staying.tolist()), set(ranks_aside.tolist())

    tally = _Tally(screening, pool, ranks, fraction, cap)
    groups = [group for group in _groups(ranks, tally.strata) if group[0] not in must_stay]
    chosen: set[int] = set()
    for rank, strata in sorted(groups, key=lambda group: group[0] not in must_go):
        if tally.can_spare(strata) and (rank in must_go or tally.comes_closer(strata)):
            tally.take(strata)
            chosen.add(rank)
    # Where every group overshoots the fraction, the smallest is still better than none.
    if unserved := tally.unserved_domains():
        for rank, strata in sorted(groups, key=lambda group: len(group[1])):
            domains = {tally.domain_of[stratum] for stratum in strata}
            if domains & unserved and tally.can_spare(strata):
                tally.take(strata)
                chosen.add(rank)
                unserved -= domains
    return pool[np.isin(ranks, np.fromiter(chosen, np.uint64))]


class _Tally:
    """Per stratum (a class of a domain): its size, its quota, and how much is set aside."""

    def __init__(
        self,
        screening: Screening,
        pool: np.ndarray,
        ranks: np.ndarray,
        fraction: float,
        cap: int | None,
    ) -> None:
        cells = strata_of(screening.catalogue)[pool]
        distinct, first, self.strata, sizes = np.unique(
            cells, return_index=True, return_inverse=True, return_counts=True
        )
        domains, quotas = distinct >> 32, np.zeros_like(sizes)
        for domain in np.unique(domains):
            own = np.flatnonzero(domains == domain)
            # Not in order of label: another domain's spelling of a class can change that order.
            own = own[np.lexsort((first[own], ranks[first[own]]))]
            quotas[own] = _quotas(sizes[own], fraction, cap)
        self.domain_of: list[int] = domains.tolist()
        self.sizes: list[int] = sizes.tolist()
        self.quotas: list[int] = quotas.tolist()
        self.taken = [0] * len(sizes)

    def can_spare(self, strata: list[int]) -> bool:
        return all(self.taken[s] + count < self.sizes[s] for s, count in _counts(strata))

    def comes_closer(self, strata: list[int]) -> bool:
        """Whether taking these images lowers the squared distance from the quotas."""
        change = sum(n * (n - 2 * (self.quotas[s] - self.taken[s])) for s, n in _counts(strata))
        return change < 0

    def take(self, strata: list[int]) -> None:
        for stratum in strata:
            self.taken[stratum] += 1

    def unserved_domains(self) -> set[int]:
        wanting = {self.domain_of[s] for s, quota in enumerate(self.quotas) if quota}
        return wanting - {self.domain_of[s] for s, taken in enumerate(self.taken) if taken}


def _counts(strata: list[int]) -> list[tuple[int, int]]:
    return [(strata[0], 1)] if len(strata) == 1 else list(Counter(strata).items())


def _quotas(sizes: np.ndarray, fraction: float, cap: int | None) -> np.ndarray:
    """Divide a domain's fraction among its classes by largest remainder, leaving each an image."""
    total = max(round(fraction * sizes.sum()), int(fraction > 0))
    total = min(total, cap or total)
    exact = sizes * total / sizes.sum()
    quotas = np.minimum(exact.astype(np.int64), sizes - 1)
    order = np.argsort(quotas - exact, kind="stable")
    quotas[order[(quotas < sizes - 1)[order]][: total - quotas.sum()]] += 1
    return quotas


def _groups(ranks: np.ndarray, strata: np.ndarray) -> Iterator[tuple[int, list[int]]]:
    """Each group's rank and the strata of its images, by rising rank."""
    order = np.argsort(ranks, kind="stable")
    distinct, starts = np.unique(ranks[order], return_index=True)
    ordered, bounds = strata[order].tolist(), [*starts.tolist(), len(order)]
    for position, rank in enumerate(distinct.tolist()):
        yield rank, ordered[bounds[position] : bounds[position + 1]]


def _group_ranks(screening: Screening, indices: np.ndarray, seed: int) -> np.ndarray:
    """Per image, a random number that is the same for its whole group.

    It comes from the content and the seed, so renaming a file moves nothing, and adding one
    moves few others.
    """
    digests, groups = screening.digests[indices], screening.catalogue.groups[indices]
    if groups.any():
        digests = linked_digests(digests, pairs_of_equals(groups))
    # SplitMix64's finaliser, which is one-to-one.
    hashed = digests ^ np.uint64(derive_seed("split", seed))
    hashed = (hashed ^ hashed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    hashed = (hashed ^ hashed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return hashed ^ hashed >> np.uint64(31)
