"""Sharing out the images to label, so that two browsers do not get the same one."""

import threading
import time
from collections.abc import Collection

from afield.site.labels import ask
from afield.site.site import Site
from afield.site.store import WAITING, Sample

_AT_A_TIME = 4
_SECONDS_HELD = 300


class Handout:
    """An image stays with its browser while that keeps answering. Then it goes to the next."""

    def __init__(self, site: Site) -> None:
        self._site, self._lock = site, threading.Lock()
        self._holders: dict[int, str] = {}
        self._held_until: dict[str, float] = {}

    def renew(self, client: str) -> None:
        self._held_until[client] = time.monotonic() + _SECONDS_HELD

    def take(self, client: str, purpose: str, have: Collection[int]) -> list[Sample]:
        """A few waiting images whose digests are not among `have`. They are drawn if need be."""
        with self._lock:
            if not (found := self._free(client, purpose, have)):
                with self._site.store(write=True) as store:
                    ask(store, self._site.path, _AT_A_TIME, purpose)
                found = self._free(client, purpose, have)
            self.renew(client)
            self._holders |= {each.image: client for each in found}
            return found

    def _free(self, client: str, purpose: str, have: Collection[int]) -> list[Sample]:
        def is_free(sample: Sample) -> bool:
            holder = self._holders.get(sample.image, client)
            return holder == client or self._held_until[holder] < time.monotonic()

        with self._site.store() as store:
            waiting = [x for x in store.samples() if (x.purpose, x.status) == (purpose, WAITING)]
        return [each for each in waiting if is_free(each) and each.digest not in have][:_AT_A_TIME]
