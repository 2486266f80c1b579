"""Handling requests: the queue, the decoding threads and the model's thread."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request

from afield.config.sizes import height_width
from afield.data.images.read import UnreadableImageError
from afield.data.loading.threads import default_threads
from afield.errors import AfieldError
from afield.inference.prediction import Prediction
from afield.inference.predictor import Input, Predictor
from afield.inference.tiled import TiledImage
from afield.serving.metrics import Metrics, RecentTraffic
from afield.serving.settings import Limits
from afield.serving.uploads import Upload, decode, receive_uploads, require_small

_DECODED_AT_ONCE = 4
Item = TypeVar("Item")
Result = TypeVar("Result")


class Service:
    """A model that takes requests. Its methods are called from the event loop."""

    def __init__(self, model: Predictor, limits: Limits) -> None:
        if model.depends_on_batch:
            raise AfieldError(
                "This model cannot be served: its prediction for an image depends on the other "
                "images of the batch, which would be other callers'. Use `afield predict`, or "
                "train with another --method."
            )
        self.model, self.limits = model, limits
        self.traffic = RecentTraffic(model.metadata)
        self.metrics = Metrics(self.traffic, model)
        self._in_flight = 0
        self.metrics.in_flight.set_function(lambda: self._in_flight)
        self._decoders = ThreadPoolExecutor(default_threads(), thread_name_prefix="afield-decode")
        self._tiling = model.metadata.pooling.tiling if model.metadata.pooling else None
        # An image's tiles fill batches by themselves, and its errors must reach no other request.
        self._batcher = Batcher(self._score, 1 if self._tiling else model.scoring_order(0)[1])
        shape = height_width(model.preprocessing.size)
        list(model.score([np.zeros((*shape, 3), np.uint8)]))  # A first call is slow.

    async def predict(self, request: Request) -> list[Prediction]:
        """A prediction for each file. One that is refused fails the whole request."""
        require_small(int(request.headers.get("content-length", 0)), self.limits)
        with self._place_in_queue():
            uploads = await receive_uploads(request, self.limits)
            work = asyncio.create_task(self._predict(uploads))
            del uploads
            # The body has been read, so the next message can only say that the client has left.
            left = asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    return work.result()
            finally:
                work.cancel()
                left.cancel()
                del work  # A failed task and this frame would keep the bytes in a cycle.
        raise HTTPException(400, "The client closed the connection.")

    async def _predict(self, uploads: list[Upload]) -> list[Prediction]:
        names, pixels = [each.name for each in uploads], []
        while uploads:  # A few at a time, so that a large request takes turns with the others.
            pixels += await self._decode(uploads[:_DECODED_AT_ONCE])
            del uploads[:_DECODED_AT_ONCE]
        found = await asyncio.gather(*map(asyncio.wrap_future, self._batcher.submit(pixels)))
        return [replace(each, path=name) for each, name in zip(found, names, strict=True)]

    def close(self) -> None:
        self._decoders.shutdown()
        self._batcher.close()

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        """Taken before the body is read, so that the queue bounds the memory too."""
        if self._in_flight >= self.limits.queue:
            cause = f"The queue of {self.limits.queue} requests is full. Try again shortly."
            raise HTTPException(503, cause, {"Retry-After": "1"})
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    async def _decode(self, uploads: Sequence[Upload]) -> list[Input]:
        how = self.model.preprocessing, self.limits, self._tiling
        futures = [self._decoders.submit(decode, each, *how) for each in uploads]
        try:
            return [await asyncio.wrap_future(each) for each in futures]
        finally:
            for each in futures:
                each.cancel()
            futures.clear()  # A failed one and its traceback would keep the bytes in a cycle.

    def _score(self, pixels: list[Input]) -> list[Prediction]:
        try:
            outputs = list(self.model.score(pixels))
        except UnreadableImageError as error:
            raise HTTPException(400, str(error)) from error
        predictions = [self.model.decide(each) for each in outputs]
        for image, output, prediction in zip(pixels, outputs, predictions, strict=True):
            content = image.source if isinstance(image, TiledImage) else image.tobytes()
            self.traffic.add(np.frombuffer(content, np.uint8), output.features, prediction.label)
        self.metrics.batch(predictions)
        return predictions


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
