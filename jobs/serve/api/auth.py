"""Authentication: which requests need the token, and how it is checked."""

import base64
import hmac
import re

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from devit_model.errors import UserError
from jobs.runtime.network import is_loopback
from jobs.serve.api.errors import handle_error
from jobs.serve.errors import AuthenticationError, ForbiddenError, ServiceError
from jobs.serve.tokens import TOKEN_VARIABLE, AccessToken

# These contain no user data, and a browser or a health probe cannot send a token for them.
_PUBLIC_PATHS = ("", "/", "/docs", "/openapi.json", "/healthz", "/readyz")
_PUBLIC_PREFIXES = ("/page/", "/docs/")
# With a generated token, a local client may use these without it. None lists, returns or modifies stored files.
_LOCAL_PATHS = re.compile(r"/v1/detect|/metrics|(/label-studio/[^/]+)?/(health|setup|predict|webhook)")
_FORWARDING_HEADERS = re.compile(r"via|(.+-)?forwarded(-.+)?|.+-(real|client|connecting)-ip")


def check_listen_address(host: str, token: AccessToken) -> None:
    """Require a configured token on any address that other machines can reach.

    Args:
        host: The address that the service listens on.
        token: The service's token.

    Raises:
        UserError: `host` is not loopback, and `token` is generated.
    """
    if token.is_generated and not is_loopback(host):
        raise UserError(
            f"other machines can reach the host {host!r}; set {TOKEN_VARIABLE} to a secret, or use 127.0.0.1"
        )


def get_route_path(request: Request) -> str:
    """Get the path of `request` below the application's route prefix."""
    return request.scope["path"].removeprefix(request.scope.get("root_path", ""))


def is_public_request(request: Request) -> bool:
    """Check whether `request` is for the page, the API reference or a health check."""
    path = get_route_path(request)
    return request.method in ("GET", "HEAD") and (path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIXES))


class AuthMiddleware:
    """Rejects cross-origin and unauthenticated requests before their body is read.

    Args:
        app: The application that handles the accepted requests.
        token: The token that clients must send.
    """

    def __init__(self, app: ASGIApp, token: AccessToken) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request = Request(scope)
            try:
                self._check_access(request)
            except ServiceError as error:
                return await handle_error(request, error)(scope, receive, send)
        await self._app(scope, receive, send)

    def _check_access(self, request: Request) -> None:
        if is_public_request(request):
            return
        if _is_cross_origin(request.headers):
            raise ForbiddenError("cross-origin requests are not allowed")
        if self._token.is_generated and _LOCAL_PATHS.fullmatch(get_route_path(request)) and _is_local(request):
            return
        if not hmac.compare_digest(_parse_token(request.headers), self._token.value.encode()):
            origin = "that `devit serve` printed" if self._token.is_generated else f"from {TOKEN_VARIABLE}"
            raise AuthenticationError(f"send the token {origin} as `Authorization: Bearer TOKEN`")


def _is_local(request: Request) -> bool:
    """Check that a request arrived on loopback, and has no sign of a reverse proxy or of DNS rebinding."""
    server = request.scope.get("server")
    host_header = request.headers.get("host", "")
    host = host_header if host_header.endswith("]") else host_header.rsplit(":", 1)[0]
    # nginx adds no forwarding header by default, but many of its versions send HTTP/1.0 upstream.
    is_proxied = request.scope.get("http_version") == "1.0" or any(map(_FORWARDING_HEADERS.fullmatch, request.headers))
    return server is not None and is_loopback(server[0]) and is_loopback(host) and not is_proxied


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers send Sec-Fetch-Site to HTTPS and loopback, and at least Origin elsewhere. Other clients send neither."""
    if fetch_site := headers.get("sec-fetch-site"):
        return fetch_site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _parse_token(headers: Headers) -> bytes:
    """Get the bearer token, or the password of Basic authentication, which is all that Label Studio can send."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode()
    if scheme.lower() != "basic":
        return b""
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
