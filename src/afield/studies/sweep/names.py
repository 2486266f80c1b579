"""The folder of each run of a sweep. A stored run keeps its name, whatever the defaults become."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from afield.runs.resume import DIGEST_OF_SETTING, differing_keys, first_config, with_stored
from afield.runs.settings import Settings, requested_values
from afield.studies.index import RunSlot


class RunNames:
    """Finds a slot's run: the one that it had, else a stored run of its settings, else a new one.

    So editing a row trains it again, and renaming a row does not.
    """

    def __init__(self, sweep: Path | None = None, places: Sequence[RunSlot] = ()) -> None:
        self._of_slot = {_key(place): place.run for place in places}
        self._configs: dict[str, dict[str, Any]] = {}
        self._alike: dict[str, list[str]] = defaultdict(list)
        for folder in sorted(sweep.glob("runs/*/")) if sweep else ():
            if config := first_config([folder]):
                self._configs[folder.name] = config
                group = _group(config["data"]["location"] or "", requested_values(config))
                self._alike[group].append(folder.name)
        self._of_digest: dict[str, str] = {}
        self._digest_of: dict[str, str] = {}
        self._inherited: dict[str, dict[str, Any]] = {}

    def find(self, slot: RunSlot, data: str, settings: Settings) -> tuple[str, dict[str, Any]]:
        """The run's name, and the values in which the row's stored runs depart from `settings`."""
        values, name = settings.result_affecting(), self._of_slot.get(_key(slot), "")
        digest = _digest([slot.dataset, values])
        row = json.dumps([slot.dataset, slot.row, slot.searched], sort_keys=True)
        if name in self._configs:
            keeps = self._is_same(name, settings, may_have_moved=True)
        else:  # Not begun. Rows that shared it may no longer be alike.
            keeps = self._digest_of.get(name, digest) == digest
        if not name or not keeps:
            alike = self._alike.get(_group(data, values), ())
            name = self._of_digest.get(digest) or next(
                (each for each in alike if self._is_same(each, settings)), self._unused(digest)
            )
        if name in self._configs:
            stored = with_stored(settings, self._configs[name]).result_affecting()
            self._inherited[row] = {key: x for key, x in stored.items() if x != values[key]}
        self._of_digest.setdefault(digest, name)
        self._digest_of[name] = digest
        return name, self._inherited.get(row, {})

    def _is_same(self, name: str, settings: Settings, may_have_moved: bool = False) -> bool:
        """A file that has moved keeps its name. The sweep compares its contents later."""
        config = self._configs[name]
        stored, now = requested_values(config), settings.result_affecting()
        keys = set(differing_keys(settings, config))
        if config["recipe"] == settings.recipe:
            keys &= {*settings.given, *config["given"]}
        if may_have_moved:
            files = (key for key, kind in DIGEST_OF_SETTING.items() if kind in config["inputs"])
            keys -= {key for key in files if Path(str(now[key])).name == Path(stored[key]).name}
        return not keys

    def _unused(self, name: str) -> str:
        while name in self._configs or name in self._digest_of:
            name = _digest(name)
        return name


def _key(slot: RunSlot) -> tuple[object, ...]:
    return slot.dataset, slot.row, slot.column, slot.seed, slot.candidate, slot.validates_on


def _group(data: str, values: dict[str, Any]) -> str:
    """What two runs must have in common to be worth comparing."""
    keys = "train.seed", "domains.holdout", "method.name"
    return json.dumps([Path(data).name, *(values[key] for key in keys)])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
