"""The History client."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, Literal, Self, TypedDict, Unpack

from statelog.history import results
from statelog.history.causality import CausalityMethods
from statelog.history.integrity import IntegrityMethods
from statelog.history.results import Change, Field, LogEntry, StoredAlert
from statelog.http import DEFAULT_URL, Http
from statelog_schemas.errors import BrokenChain, InvalidInput
from statelog_schemas.state import values
from statelog_schemas.state.patch import Patch, decode_patch

REPLAY_SECONDS_MAX = 600.0
_PAGE = 5000

Time = datetime | str


class When(TypedDict, total=False):
    """One moment, named by at most one of these. Without any, it is the latest version."""

    # Inclusive. A time without a zone is UTC. Text may also be as in "10m ago".
    at: Time | None
    checkpoint: str | None
    # An alert, or its id: the version before the one at which it began.
    before_alert: StoredAlert | str | None
    # A cause's id: the version before its first record.
    before_cause: str | None
    # A path: the version before its first change.
    before_change: str | None


class History(CausalityMethods, IntegrityMethods):
    """Safe to share between threads. A read gives the exact answer, or raises an error that names the cause.

    With Kafka, the store is a moment behind the agents. sync() waits for it.
    """

    def __init__(self, url: str = DEFAULT_URL, token: str | None = None) -> None:
        self._http = Http(url, token, REPLAY_SECONDS_MAX)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def sync(self, timeout: float = 30) -> None:
        """Return once every record that was delivered before this call can be read."""
        self._http.request("POST", "/v1/sync", params={"timeout_seconds": timeout})

    def state(
        self, agent_id: str, version: int | None = None, *, path: str = "", **when: Unpack[When]
    ) -> Any:
        """The state at a moment as a plain value, or the value at a JSON Pointer in it."""
        found = self._http.json("/v1/state", agent=agent_id, path=path, **_moment(version, when))
        return values.decode(found["state"])

    def diff(self, agent_id: str, start: int | Time, end: int | Time = "latest") -> Patch:
        """The RFC 6902 patch between two points.

        Each is a version, a time, "latest", or text such as "checkpoint:paid" or "before-cause:call_1".
        """
        return decode_patch(
            self._http.json("/v1/diff", agent=agent_id, **{"from": _text(start)}, to=_text(end))["patch"]
        )

    def blame(
        self,
        agent_id: str,
        path: str,
        version: int | None = None,
        *,
        limit: int | None = None,
        **when: Unpack[When],
    ) -> list[Change]:
        """Every change to the value at a path, oldest first, or the latest `limit` of them.

        The first is the one that gave it a value, which may be version 0. The path is read at the
        moment given, and an item of a list is followed back from there.
        """
        found = blame_pages(self._http, agent_id, {"path": path, **_moment(version, when)}, limit)
        return [results.change_of(change) for change in found]

    def annotate(
        self, agent_id: str, version: int | None = None, *, depth: int | None = None, **when: Unpack[When]
    ) -> list[Field]:
        """Each field of the state, down to a depth, with the last change to it."""
        found = self._http.json("/v1/annotate", agent=agent_id, depth=depth, **_moment(version, when))
        return [results.field_of(field) for field in found["fields"]]

    def bisect(
        self, agent_id: str, expression: str, *, first: int | None = None, last: int | None = None
    ) -> LogEntry | None:
        """The first record after which a CEL expression holds, such as "state.risk > 0.8"."""
        found = self._http.json("/v1/bisect", agent=agent_id, expression=expression, first=first, last=last)
        return found["record"] and results.entry_of(found["record"])

    def log(self, agent_id: str, first: int = 0, last: int | None = None) -> Iterator[LogEntry]:
        """The agent's records, oldest first, fetched as they are needed."""
        following = first
        while following is not None:
            page = self._http.json(
                "/v1/log", agent=agent_id, first=following, last=last, limit=_PAGE, newest=False
            )
            for record in page["records"]:
                if problem := record["problem"]:
                    raise BrokenChain(problem.pop("message"), **problem)
                yield results.entry_of(record)
            following = page["next"]

    def agents(
        self, search: str = "", *, type: str | None = None, tags: Mapping[str, str] | None = None
    ) -> list[dict[str, Any]]:
        """Rows of the view `agents`, by id. `search` is looked for in ids, types and the values of tags."""
        pairs = [f"{name}={value}" for name, value in (tags or {}).items()]
        found = list_pages(
            self._http, "agents", {"search": search, "type": type, "tag": pairs, "order": "id"}
        )
        return [{**agent, "time": datetime.fromisoformat(agent["time"])} for agent in found]

    def alerts(
        self,
        agent_id: str | None = None,
        *,
        rule: str | None = None,
        status: str | None = None,
        type: str | None = None,
        since: Time | None = None,
        until: Time | None = None,
    ) -> list[StoredAlert]:
        """Each alert once, with its latest status, in the order in which they began."""
        filters = {"agent": agent_id, "rule": rule, "status": status, "type": type}
        found = list_pages(self._http, "alerts", {**filters, "since": _text(since), "until": _text(until)})
        # A new alert can push one from a page onto the next.
        return [results.alert_of(alert) for alert in {alert["id"]: alert for alert in found[::-1]}.values()]

    def sql(self, query: str) -> list[dict[str, Any]]:
        """Run one SELECT on the store's views. Dates and times come back as Python's."""
        return results.sql_rows(json.loads(self.sql_bytes(query, "json")))

    def sql_bytes(self, query: str, format: Literal["json", "csv", "parquet"]) -> bytes:
        """The result of one SELECT as the content of a file."""
        try:
            query.encode()
        except UnicodeEncodeError:
            raise InvalidInput("SQL must be valid Unicode.") from None
        return self._http.request("POST", "/v1/sql", json={"sql": query, "format": format})


def blame_pages(http: Http, agent_id: str, start: dict[str, Any], limit: int | None) -> list[dict[str, Any]]:
    """The changes of /v1/blame over all its pages, oldest first."""
    found: list[dict[str, Any]] = []
    while start and (wanted := _wanted(limit, found)):
        page = http.json("/v1/blame", agent=agent_id, limit=wanted, **start)
        found += page["changes"]
        start = page["next"]
    return found[::-1]


def list_pages(
    http: Http, name: str, filters: dict[str, Any], limit: int | None = None, key: str = ""
) -> list[dict[str, Any]]:
    """The items of a route that takes `limit` and `offset`, over all its pages."""
    found: list[dict[str, Any]] = []
    while wanted := _wanted(limit, found):
        found += (page := http.json(f"/v1/{name}", limit=wanted, offset=len(found), **filters)[key or name])
        if len(page) < wanted:
            break
    return found


def _wanted(limit: int | None, found: list[Any]) -> int:
    return _PAGE if limit is None else min(_PAGE, limit - len(found))


def _moment(version: int | None, when: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := when.keys() - When.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return {"version": version, **{name: _text(value) for name, value in when.items()}}


def _text(value: Any) -> Any:
    if isinstance(value, StoredAlert):
        return value.id
    return value.isoformat() if isinstance(value, datetime) else value
