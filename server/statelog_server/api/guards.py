"""Checks that come before any route: which site is asking, and how large the body is."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from statelog_schemas.errors import LimitExceeded, NotAllowed, StatelogError
from statelog_schemas.limits import MESSAGE_BYTES_MAX, MIB
from statelog_server.api.errors import error_response
from statelog_server.auth.doorkeeper import Doorkeeper
from statelog_server.runtime.settings import Settings, is_loopback

# Routes that take records, states or spans. Every other body is a query or a short document.
LARGE_BODY_PATHS = ("/v1/records", "/v1/mutations", "/v1/leases/records", "/v1/traces")
SMALL_BODY_BYTES_MAX = 4 * MIB

_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


class Guards:
    def __init__(self, app: ASGIApp, settings: Settings, door: Doorkeeper) -> None:
        self.app = app
        self.door = door
        self.proxy = settings.proxy
        self.public = urlsplit(settings.console_url)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        limit = MESSAGE_BYTES_MAX if scope["path"] in LARGE_BODY_PATHS else SMALL_BODY_BYTES_MAX
        too_large = f"The request's body is over the limit of {limit:,} bytes."
        headers = Headers(scope=scope)
        refusal = self._site_refusal(scope, headers)
        if refusal is None and int(headers.get("content-length", 0)) > limit:
            refusal = LimitExceeded(too_large)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise HTTPException(413, too_large)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(
                    _RESPONSE_HEADERS | scope.get("state", {}).get("answer_headers", {})
                )
            await send(message)

        app = self.app if refusal is None else error_response(refusal)
        await app(scope, receive_within_limit, send_with_headers)

    def _trusts_this_machine(self, scope: Scope, headers: Headers) -> bool:
        """Whether the request could get in merely by coming from this machine, as a browser's does."""
        if self.proxy and self.proxy.person_header in headers:
            peer = (scope.get("client") or [""])[0]
            return is_loopback(peer) and self.proxy.is_at(peer)
        return self.door.is_open

    def _site_refusal(self, scope: Scope, headers: Headers) -> StatelogError | None:
        path, host = scope["path"], headers.get("host", "")
        name = host.rpartition("]")[0][1:] if host.startswith("[") else host.partition(":")[0]
        # A page can point its own domain at 127.0.0.1. Without tokens, only the Host gives that away.
        is_ours = name == self.public.hostname or is_loopback(name)
        if not is_ours and self._trusts_this_machine(scope, headers):
            return NotAllowed("This server answers only to its own address. Name another with --public-url.")
        origin = headers.get("origin")
        foreign = origin is not None and origin.partition("://")[2] not in (host, self.public.netloc)
        # A link from another site may open the console, but nothing from there may call the API.
        if foreign or (path.startswith("/v1/") and headers.get("sec-fetch-site", "").endswith("-site")):
            return NotAllowed("Pages of other sites may not use this server.")
        return None
