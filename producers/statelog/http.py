"""Requests to a statelog server. The server's errors are raised again here, as the same classes."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Any, cast
from urllib.parse import urlencode, urlsplit

import orjson

from statelog_schemas import errors
from statelog_schemas.api.lag import Lag
from statelog_schemas.api.request import AnswerT, ApiRequest, answer_type
from statelog_schemas.backoff import Backoff
from statelog_schemas.state import jsontext

DEFAULT_URL = "http://127.0.0.1:8470"
CONNECT_TIMEOUT_SECONDS = 5.0
BUSY_PAUSE_SECONDS_MAX = 4.0

_BY_STATUS: dict[int, type[errors.StatelogError]] = {
    401: errors.NotAllowed,
    403: errors.NotAllowed,
    413: errors.LimitExceeded,
}


class Http:
    """Safe to share between threads. After a fork, make a new one."""

    def __init__(self, url: str, token: str | None = None, timeout_seconds: float = 60.0) -> None:
        import urllib3  # Slow to import, and a journal-only log never needs it.

        if urlsplit(url).scheme not in ("http", "https"):
            raise errors.InvalidInput(f"{url!r} is not a server's address. Write it like {DEFAULT_URL}.")
        if token and not (token.isascii() and token.isprintable()):
            raise errors.InvalidInput("A token may hold only printable ASCII characters.")
        self.url = url.rstrip("/")
        self.timeout_seconds = timeout_seconds
        # Called with what each answer says of the store's lag, an error's too.
        self.on_lag: Callable[[Lag], object] | None = None
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._pool = urllib3.PoolManager(retries=False, maxsize=8)

    def ask(
        self, request: ApiRequest[AnswerT], *, fresh: bool = False, timeout: float | None = None
    ) -> AnswerT:
        """Send one of the requests of statelog_schemas.api, and return its answer.

        With `fresh`, the server first waits until all that was delivered to it can be read.
        """
        content = self.ask_bytes(request, fresh=fresh, timeout=timeout)
        kind = answer_type(request.__class__)
        answer: Any = content if kind is bytes else None if kind is type(None) else self._decoded(content)
        return cast(AnswerT, kind.from_json(answer) if hasattr(kind, "from_json") else answer)

    def ask_bytes(
        self, request: ApiRequest[Any], *, fresh: bool = False, timeout: float | None = None
    ) -> bytes:
        """As ask(), but the answer is returned as it came."""
        method, path = request.route.split()
        fields = request.sent_fields()
        return self.request(
            method,
            path,
            params=(fields if request.sent_as == "query" else {}) | {"fresh": "true" if fresh else None},
            json=fields if request.sent_as == "json" else None,
            body=fields["body"] if request.sent_as == "bytes" else None,
            timeout=timeout,
        )

    def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, Any] | None = None,
        body: bytes | None = None,
        json: Any = None,
        timeout: float | None = None,
    ) -> bytes:
        """Return the response's body. Parameters that are None are left out.

        A server that is too busy to begin the request is asked again, until the timeout has passed.
        """
        headers = dict(self._headers)
        if json is not None:
            body, headers["Content-Type"] = _encoded(json), "application/json"
        elif body is not None:
            headers["Content-Type"] = "application/octet-stream"
        seconds = self.timeout_seconds if timeout is None else timeout
        url, deadline = self.url + path + _query(params or {}), time.monotonic() + seconds
        backoff = Backoff(0.5, BUSY_PAUSE_SECONDS_MAX)
        while True:
            try:
                return self._once(method, url, body, headers, seconds)
            except errors.Unavailable as refusal:
                # Clients that were refused together should not come back together.
                pause = backoff.after_failure() * random.SystemRandom().uniform(0.5, 1)
                seconds = deadline - time.monotonic() - pause
                if not refusal.facts.get("busy") or seconds <= 0:
                    raise
            time.sleep(pause)

    def json(self, path: str, /, **params: Any) -> Any:
        return self._decoded(self.request("GET", path, params=params))

    def close(self) -> None:
        self._pool.clear()

    def _once(
        self, method: str, url: str, body: bytes | None, headers: dict[str, str], seconds: float
    ) -> bytes:
        import urllib3

        timeout = urllib3.Timeout(connect=min(seconds, CONNECT_TIMEOUT_SECONDS), read=seconds)
        try:
            response = self._pool.request(method, url, body=body, headers=headers, timeout=timeout)
        except urllib3.exceptions.HTTPError as error:
            raise errors.Unavailable(
                f"The statelog server at {self.url} did not answer ({error.__cause__ or error}). "
                "Start it with `statelog serve`, or give its address."
            ) from None
        if self.on_lag and (lag := Lag.from_headers(response.headers)):
            self.on_lag(lag)
        if response.status >= 300:
            raise _error(response.status, response.data, self.url)
        return response.data

    def _decoded(self, content: bytes) -> Any:
        try:
            return jsontext.loads(content)
        except errors.InvalidInput:
            raise errors.Unavailable(f"{self.url} did not answer as a statelog server does.") from None


def _encoded(body: Any) -> bytes:
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError as error:
        raise errors.InvalidInput(f"The request cannot be sent as JSON: {error}.") from None


def _query(params: Mapping[str, Any]) -> str:
    given = {name: value for name, value in params.items() if value is not None}
    try:
        return f"?{urlencode(given, doseq=True)}" if given else ""
    except UnicodeEncodeError:
        raise errors.InvalidInput("Ids, paths and names must be valid Unicode.") from None


def _error(status: int, body: bytes, url: str) -> errors.StatelogError:
    try:
        facts = dict(orjson.loads(body)["error"])
        code, message = facts.pop("code"), facts.pop("message")
    except (ValueError, TypeError, KeyError):
        # Not our server's answer: a proxy's, or another program's. It says nothing about the request.
        return _BY_STATUS.get(status, errors.Unavailable)(f"{url} answered with HTTP status {status}.")
    kind = errors.BY_CODE.get(code, errors.Unavailable if status >= 500 else errors.StatelogError)
    return kind(message, **facts)
