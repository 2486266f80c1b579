"""`afield.serve`."""

import ipaddress
import logging
import socket
from importlib.util import find_spec
from typing import Any

from afield.errors import AfieldError, missing_extra
from afield.files import PathLike
from afield.inference.open import load
from afield.inference.predictor import Predictor
from afield.progress import Progress
from afield.serving.settings import Limits

log = logging.getLogger(__name__)

_NEEDED = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")


def serve(
    run: PathLike | Predictor,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    max_megabytes: float = Limits.max_megabytes,
    max_megapixels: float = Limits.max_megapixels,
    max_tiles: int = Limits.max_tiles,
    queue: int = Limits.queue,
    **options: Any,
) -> None:
    """Serve HTTP requests until Ctrl-C or SIGTERM, and then finish those that are under way.

    Args:
        run: A run, an ONNX file or a loaded model.
        port: 0 takes a free one.
        token: The bearer token that requests must carry.
        queue: The requests that may be under way at once. Further ones get a 503.
        options: Those of `afield.load`.
    """
    if not all(map(find_spec, _NEEDED)):
        raise missing_extra("Serving", " ".join(_NEEDED).replace("_", "-"), "serve")
    from afield.serving.app import create_app
    from afield.serving.connections import http_server

    require_valid_token(token)
    limits = Limits(max_megabytes, max_megapixels, queue, max_tiles=max_tiles)
    model = run if isinstance(run, Predictor) else load(run, **options)
    app = create_app(model, token, limits)
    with listen(host, port) as listener:
        address, port, *_ = listener.getsockname()
        if token is None and not ipaddress.ip_address(address).is_loopback:
            log.warning(f"Anyone who can reach {host} can use this model. Consider --token.")
        shown = f"[{address}]" if ":" in address else address
        Progress().say(f"Serving at http://{shown}:{port}, model {model.model_id}. Ctrl-C stops.")
        http_server(app).run([listener])


def require_valid_token(token: str | None) -> None:
    if token is not None and not (token and all("!" <= each <= "~" for each in token)):
        raise AfieldError("--token is empty, or has spaces or characters that are not ASCII.")


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0].rstrip(".")
        raise AfieldError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host."
        ) from error
    # Connections inherit it. Without it, a response's body waits 40 ms behind its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
