"""`afield serve`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from afield.cli import flags
from afield.cli.flags import option
from afield.serving.settings import Limits


def serve(
    run: flags.Model,
    host: str = option("ADDRESS", "0.0.0.0 accepts other machines.", "127.0.0.1"),
    port: int = option("N", "0 picks a free port.", 8000),
    token: str | None = typer.Option(None, envvar="AFIELD_TOKEN", help="Required bearer token."),
    max_megabytes: float = option("N", "Request size limit.", Limits.max_megabytes),
    max_megapixels: float = option("N", "Image size limit.", Limits.max_megapixels),
    max_tiles: int = option("N", "Tiles of an image, for a tiled model.", Limits.max_tiles),
    queue: int = option("N", "Limit on concurrent requests; more get a 503.", Limits.queue),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
) -> None:
    """Serve a model over HTTP: POST /predict, GET /health and a page to try it."""
    options = flags.given(locals())
    from afield.serving.server import serve

    with stopping_cleanly():
        serve(**options)


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """uvicorn raises SIGTERM again once it has finished its requests. That is a clean stop."""
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
