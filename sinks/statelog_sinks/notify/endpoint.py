"""Posts JSON to a receiver's URL. All of that URL but its host and port is treated as a secret."""

import base64
import hashlib
import http.client
import re
import urllib.request
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes, urlsplit

from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from statelog_schemas.errors import InvalidInput, Unavailable

RETRY_AFTER_SECONDS_MAX = 3600


class PostFailed(Unavailable):
    """`status` is the HTTP status, or None without an answer. `retry_after_seconds` may be 0."""


class _AnyStatus(urllib.request.HTTPErrorProcessor):
    """Hands back every answer as it is. A followed redirect would turn the POST into an empty GET."""

    def http_response(
        self, request: urllib.request.Request, response: http.client.HTTPResponse
    ) -> http.client.HTTPResponse:
        return response

    https_response = http_response


class Endpoint:
    def __init__(self, kind: str, url: str, path_suffix: str = "") -> None:
        url = url.strip()
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or not re.fullmatch("[!-~]+", url):
            raise InvalidInput(
                f"The {kind} URL must have the form http(s)://HOST[:PORT]/PATH, "
                "with spaces and other special characters percent-encoded."
            )
        host = parts.netloc.rpartition("@")[2]
        path = parts.path.rstrip("/").removesuffix(path_suffix) + path_suffix if path_suffix else parts.path
        self._url = parts._replace(netloc=host, path=path, fragment="").geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "statelog"}
        if parts.username is not None:
            credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
        # Unlike urllib3, urllib honours the proxy variables and never logs a request's path.
        self._opener = urllib.request.build_opener(_AnyStatus)
        self.key = hashlib.sha256(f"{kind} {self._url}".encode()).hexdigest()[:16]
        self.name = f"{kind} at {host}"

    def post(self, body: bytes, headers: Mapping[str, str], timeout_seconds: float) -> None:
        """Raises NotDelivered unless the answer is 2xx."""
        request = urllib.request.Request(self._url, body, {**self._headers, **headers})
        try:
            with self._opener.open(request, timeout=timeout_seconds) as response:
                status, retry_after = response.status, response.headers.get("Retry-After", "0")
        except (OSError, http.client.HTTPException) as error:
            # The text of an HTTPException quotes the peer, which may have echoed the path.
            reason = getattr(error, "reason", error) if isinstance(error, OSError) else "it is not valid HTTP"
            raise PostFailed(f"no answer ({reason})", status=None, retry_after_seconds=0) from None
        if not 200 <= status < 300:
            raise PostFailed(f"HTTP {status}", status=status, retry_after_seconds=_seconds(retry_after))


def _seconds(retry_after: str) -> float:
    try:
        return min(Retry().parse_retry_after(retry_after), RETRY_AFTER_SECONDS_MAX)
    except InvalidHeader:
        return 0
