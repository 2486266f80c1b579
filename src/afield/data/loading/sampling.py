"""Which images a step trains on. It is a function of the step's number, so it resumes for free."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from afield.seeds import stream

Sampling = Literal["balanced", "replacement", "pooled"]
# More, and a rare class's images would be learnt by heart, wrong labels and all.
_MOST_REPEATS = 10


def _evened_out(pool: np.ndarray, labels: np.ndarray) -> np.ndarray:
    counts = np.bincount(labels)
    return pool.repeat(
        np.minimum(np.rint(counts.max() / counts[labels]), _MOST_REPEATS).astype(int)
    )


class Sampler:
    """Draws from `pools`, the training images of each source.

    "balanced" takes `batch_size` images per source, in shuffled passes over each; "replacement"
    draws them independently, as DomainBed does; "pooled" takes `batch_size` in all, in shuffled
    passes over the sources together. With more than `max_domains` sources, a step takes that many,
    and they come round in shuffled turns. Given `labels`, a source's classes are evened out.
    """

    def __init__(
        self,
        pools: Sequence[np.ndarray],
        sampling: Sampling,
        batch_size: int,
        max_domains: int,
        seed: int,
        labels: np.ndarray | None = None,
    ) -> None:
        self.images = sum(map(len, pools))
        self._by_id = np.sort(np.concatenate(pools))
        if labels is not None:
            pools = [_evened_out(pool, labels[pool]) for pool in pools]
        self.pools, self.sampling, self.batch_size, self.seed = pools, sampling, batch_size, seed
        self.domains_per_step = min(len(pools), max_domains)
        self.images_per_step = batch_size * (1 if sampling == "pooled" else self.domains_per_step)
        self._starts = np.cumsum([0, *map(len, pools)])
        self._latest_pass: dict[int | str, tuple[int, np.ndarray]] = {}

    def steps_for(self, epochs: float) -> int:
        """The steps that draw `epochs` times as many images as there are."""
        return int(np.ceil(epochs * self.images / self.images_per_step))

    def ids_of(self, images: Sequence[int] | np.ndarray) -> np.ndarray:
        """Each image's place among all the training images, from 0 to `images` − 1."""
        return np.searchsorted(self._by_id, images)

    def draw(self, step: int) -> dict[int, np.ndarray]:
        """The step's images by source, sources in rising order."""
        if self.sampling == "pooled":
            places = self._next_places("pooled", int(self._starts[-1]), step)
            owners = np.searchsorted(self._starts, places, side="right") - 1
            return {
                source: self.pools[source][places[owners == source] - self._starts[source]]
                for source in np.unique(owners).tolist()
            }
        turn, sources = self._sources(step)
        return {source: self._from_source(source, step, turn) for source in sources}

    def _sources(self, step: int) -> tuple[int, list[int]]:
        turn, place = divmod(step, len(self.pools) // self.domains_per_step)
        order = stream(self.seed, "sources", turn).permutation(len(self.pools))
        start = place * self.domains_per_step
        return turn, sorted(order[start : start + self.domains_per_step].tolist())

    def _from_source(self, source: int, step: int, turn: int) -> np.ndarray:
        pool = self.pools[source]
        if self.sampling == "replacement":
            return stream(self.seed, "draw", source, step).choice(pool, self.batch_size)
        return pool[self._next_places(source, len(pool), turn)]

    def _next_places(self, name: int | str, size: int, turn: int) -> np.ndarray:
        """A batch out of the endless sequence of shuffled passes over `size` places."""
        start = turn * self.batch_size
        passes, offsets = np.divmod(np.arange(start, start + self.batch_size), size)
        places = np.empty_like(offsets)
        for number in np.unique(passes).tolist():
            if self._latest_pass.get(name, (None,))[0] != number:
                order = stream(self.seed, "pass", name, number).permutation(size)
                self._latest_pass[name] = number, order
            places[passes == number] = self._latest_pass[name][1][offsets[passes == number]]
        return places
