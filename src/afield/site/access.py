"""Who may use a site's web app. Other pages in the same browser may not."""

import ipaddress
import secrets
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LARGEST_REQUEST = 2**16
_COOKIE_SECONDS = 30 * 24 * 3600
_HEADERS = {
    b"content-security-policy": (
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    b"cross-origin-resource-policy": b"same-origin",
    b"referrer-policy": b"same-origin",
    b"x-content-type-options": b"nosniff",
    b"cache-control": b"no-store",
}


class AccessControl:
    """ASGI middleware that checks a request's host, origin, token and size.

    Args:
        token: Without one, only loopback addresses are accepted as the host.
        names: Host names to accept. Any other could be one that a stranger points at this machine.
    """

    def __init__(self, app: ASGIApp, token: str | None, names: Iterable[str]) -> None:
        self.app, self.token = app, token
        self.names = {"localhost", *(name.lower() for name in names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = list((_HEADERS | dict(message["headers"])).items())
            await send(message)

        refusal = self._check(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send_with_headers)

    def _check(self, request: Request) -> Response | None:
        headers, host = request.headers, request.headers.get("host", "")
        if not self._is_own_host(host):
            return PlainTextResponse(
                "This host name is not accepted. Use the link that `afield site open` printed, or "
                "pass the name to it as --allow-host.",
                403,
            )
        is_front_page = request.method == "GET" and request.scope["path"] == "/"
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}") or (
            is_foreign and not is_front_page
        ):
            return PlainTextResponse("Requests from other web pages are refused.", 403)
        if self.token is not None:
            # Cookies are shared by all the ports of a host.
            cookie = f"afield-site-{(request.scope.get('server') or ('', 0))[1]}"
            if is_front_page and self._is_token(request.query_params.get("token")):
                response = RedirectResponse("./", 303)
                response.set_cookie(cookie, self.token, _COOKIE_SECONDS, httponly=True)
                return response
            bearer = headers.get("authorization", "").removeprefix("Bearer ")
            if not (self._is_token(request.cookies.get(cookie)) or self._is_token(bearer)):
                message = "Open the full link that `afield site open` printed, with its token."
                return PlainTextResponse(message, 401, {"WWW-Authenticate": "Bearer"})
        if request.method not in ("GET", "HEAD"):
            if headers.get("content-type", "").partition(";")[0] != "application/json":
                return PlainTextResponse("Send the request as application/json.", 415)
            if "transfer-encoding" in headers or (
                int(headers.get("content-length", 0)) > _LARGEST_REQUEST
            ):
                return PlainTextResponse(f"Send at most {_LARGEST_REQUEST:,} bytes.", 413)
        return None

    def _is_own_host(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name in self.names:
                return True
            return ipaddress.ip_address(name).is_loopback or self.token is not None
        except ValueError:
            return False

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest(ascii(given), ascii(self.token))
