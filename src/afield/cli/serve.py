"""`afield serve`."""

import signal
import sys
from typing import Annotated, Any

import typer

from afield.cli import flags
from afield.serving.settings import Limits


def serve(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, its model, or an ONNX file.")],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes a free port.")] = 8000,
    token: Annotated[
        str | None,
        typer.Option(metavar="TEXT", envvar="AFIELD_TOKEN", help="Require this bearer token."),
    ] = None,
    max_megabytes: Annotated[
        float, typer.Option(metavar="N", help="The largest request.")
    ] = Limits.max_megabytes,
    max_megapixels: Annotated[
        float, typer.Option(metavar="N", help="The largest image.")
    ] = Limits.max_megapixels,
    queue: Annotated[
        int, typer.Option(metavar="N", help="Requests under way at once; more get a 503.")
    ] = Limits.queue,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
) -> None:
    """Serve a model over HTTP: POST /predict, GET /health and a page to try it."""
    options: dict[str, Any] = flags.given(locals()) | {"device": device or "auto"}
    from afield.serving.server import serve

    # uvicorn raises the signal again once it has answered its requests. That is a clean stop.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    try:
        serve(**options)
    finally:
        signal.signal(signal.SIGTERM, before)
