"""Scoring the images of concurrent requests together."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Calls `function` on one thread, with up to `size` of the items that are waiting.

    It never waits for a batch to fill: items gather while the batch before them is computed.
    """

    def __init__(self, function: Callable[[list[Item]], Sequence[Result]], size: int) -> None:
        self._function, self._size = function, size
        self._waiting: deque[tuple[Item, Future[Result]]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="afield-model")

    def submit(self, items: Sequence[Item]) -> list[Future[Result]]:
        futures: list[Future[Result]] = [Future() for _ in items]
        self._waiting.extend(list(zip(items, futures, strict=True)))
        self._thread.submit(self._drain)
        return futures

    def close(self) -> None:
        """Finish what is waiting, and end the thread."""
        self._thread.shutdown()

    def _drain(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
            if wanted := [each for each in taken if each[1].set_running_or_notify_cancel()]:
                self._compute(*zip(*wanted, strict=True))

    def _compute(self, items: Sequence[Item], futures: Sequence[Future[Result]]) -> None:
        try:
            results = list(zip(futures, self._function(list(items)), strict=True))
        except Exception as error:  # Each request must get a result, and the thread must go on.
            for future in futures:
                future.set_exception(error)
        else:
            for future, result in results:
                future.set_result(result)
