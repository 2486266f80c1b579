"""Decoding batches on threads: Pillow releases the GIL, and threads share the catalogue."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from afield.data.images.read import UnreadableImageError

Item = TypeVar("Item")
Result = TypeVar("Result")


def or_error(decode: Callable[[Item], Result]) -> Callable[[Item], Result | UnreadableImageError]:
    """`decode`, but returning the error of an unreadable image, so that the rest go on."""

    def attempt(item: Item) -> Result | UnreadableImageError:
        try:
            return decode(item)
        except UnreadableImageError as error:
            return error

    return attempt


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(8, usable or 1)


def map_batches(
    function: Callable[[Item], Result],
    batches: Iterable[Sequence[Item]],
    threads: int,
    ahead: int = 0,
) -> Iterator[tuple[Sequence[Item], list[Result]]]:
    """Each batch with its results, in order, while `ahead` later batches are being worked on."""
    if threads <= 1 and not (threads and ahead):
        for batch in batches:
            yield batch, [function(item) for item in batch]
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="afield-decode")
    started: deque[tuple[Sequence[Item], Iterator[Result]]] = deque()
    try:
        for batch in batches:
            started.append((batch, pool.map(function, batch)))
            if len(started) > ahead:
                oldest, results = started.popleft()
                yield oldest, list(results)
        for oldest, results in started:
            yield oldest, list(results)
    finally:
        pool.shutdown(cancel_futures=True)
