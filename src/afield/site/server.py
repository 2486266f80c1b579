"""Running a site's web app."""

import ipaddress
import secrets
import socket
import threading
import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from urllib.parse import quote

from afield.errors import AfieldError, missing_extra
from afield.progress import Progress
from afield.serving.server import listen, require_valid_token
from afield.site.site import Site


def serve_site(
    site: Site,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    allow_host: Sequence[str] = (),
    browser: bool = False,
) -> None:
    """Serve until Ctrl-C. Where other machines can reach it, a token is made if none is given."""
    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise missing_extra("The web app", "fastapi uvicorn", "serve")
    from afield.serving.connections import http_server
    from afield.site.app import create_app

    require_valid_token(token)
    with listen(host, port) as listener:
        address, port, *_ = listener.getsockname()
        bound, names = ipaddress.ip_address(address), [*allow_host, host]
        if allow_host or not bound.is_loopback:  # Another name means a proxy in front.
            token = token or secrets.token_urlsafe(16)
        shown = f"[{address}]" if bound.version == 6 else address
        if bound.is_unspecified:
            shown = socket.gethostname()
            names += [shown, f"{shown}.local"]
        link = f"http://{shown}:{port}/" + (f"?token={quote(token, safe='')}" if token else "")
        Progress().say(f"Open {link} in a browser. Ctrl-C stops it; every label is already saved.")
        if bound.is_unspecified:
            Progress().say(
                "If another device cannot find that name, use this machine's IP address."
            )
        threading.Thread(target=_warm_up, args=[site], daemon=True).start()
        if browser:
            threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
        http_server(create_app(site, token, names)).run([listener])


def _warm_up(site: Site) -> None:
    """Load the model and the features while the first page is read."""
    with suppress(AfieldError):  # The page that needs them reports it.
        site.estimate()
