"""The HTTP server, with time limits that uvicorn lacks, so that no client can hold it up."""

import asyncio
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 10.0
# For the rest of a body, once the request is refused or the server is stopping.
GRACE_SECONDS = 5.0


def http_server(app: ASGIApp, **options: Any) -> uvicorn.Server:
    """`options` are those of `uvicorn.Config`."""
    options = {"log_level": "warning", "ws": "none", "interface": "asgi3"} | options
    return uvicorn.Server(uvicorn.Config(_draining(app), http=_Connection, **options))


class _Connection(H11Protocol):
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_header()

    def on_response_complete(self) -> None:
        self._await_header()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(GRACE_SECONDS, self._close_if_uploading)

    def _close_if_uploading(self) -> None:
        if self.cycle and self.cycle.more_body:
            self.transport.close()

    def _await_header(self) -> None:
        def close_unless_it_came(previous: object) -> None:
            if self.cycle is previous:
                self.transport.close()

        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(HEADER_SECONDS, close_unless_it_came, self.cycle)


def _draining(app: ASGIApp) -> ASGIApp:
    """Send a refusal, then read the rest of the body. Otherwise the client gets only a reset."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        is_unread, is_refusal = True, False

        async def tracked() -> Message:
            nonlocal is_unread
            message = await receive()
            is_unread = message.get("more_body", False)
            return message

        async def send_and_drain(message: Message) -> None:
            nonlocal is_refusal
            is_refusal |= message.get("status", 0) >= 400
            if is_refusal and is_unread and "body" in message and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(GRACE_SECONDS):
                        while is_unread:
                            await tracked()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, tracked, send_and_drain)

    return wrapped
