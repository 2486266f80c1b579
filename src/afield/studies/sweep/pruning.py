"""Keeping only the models that source validation chooses."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from afield.errors import AfieldError
from afield.studies.index import RunSlot, SweepIndex, run_folder


class Pruner:
    """Deletes a model once a finished candidate beats it in every cell where it competes.

    Later runs cannot reverse this, so shards may prune at any time. Records are never deleted.
    """

    def __init__(self, index: SweepIndex, sweep: Path) -> None:
        self.sweep = sweep
        self.cells_of: dict[str, list[list[RunSlot]]] = defaultdict(list)
        cells: dict[tuple[object, ...], list[RunSlot]] = defaultdict(list)
        for place in index.places:
            if place.validates_on is None:
                candidates = cells[place.dataset, place.row, place.column, place.seed]
                candidates.append(place)
                self.cells_of[place.run].append(candidates)
        self.chosen_count = len(cells)
        self._scores: dict[str, float] = {}

    def after(self, run: str) -> None:
        """Prune `run` and the other candidates of its cells."""
        affected = {run} | {place.run for candidates in self.cells_of[run] for place in candidates}
        for name in affected:
            if self._is_done(name) and all(self._winner(r) != name for r in self.cells_of[name]):
                run_folder(self.sweep, name).model.unlink(missing_ok=True)

    def _winner(self, candidates: list[RunSlot]) -> str:
        finished = [place for place in candidates if self._is_done(place.run)]
        return max(finished, key=lambda place: (self._scores[place.run], place.candidate)).run

    def _is_done(self, run: str) -> bool:
        if run not in self._scores and (folder := run_folder(self.sweep, run)).is_finished:
            with suppress(AfieldError):  # A damaged run beats no other, and the status names it.
                self._scores[run] = folder.read_summary()["validation_accuracy"] or 0.0
        return run in self._scores
