"""The History client."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, Self, TypedDict, Unpack, cast

from statelog.history import pages, results
from statelog.history.access import AccessMethods
from statelog.history.arguments import Time, tag_pairs, time_text
from statelog.history.causality import CausalityMethods
from statelog.history.comparing import ComparingMethods
from statelog.history.conversation import ConversationMethods
from statelog.history.directives import DirectiveMethods
from statelog.history.fleet import Fleet
from statelog.history.integrity import IntegrityMethods
from statelog.history.on_call import AlertFilters, OnCallMethods, alert_fields
from statelog.history.pages import blame_pages as blame_pages
from statelog.history.pages import list_pages as list_pages
from statelog.history.results import Change, Field, LogEntry, StoredAlert
from statelog.history.search import SearchMethods
from statelog.history.sql import SqlMethods
from statelog.history.streams import StreamMethods
from statelog.history.tokens import TokenMethods
from statelog.http import DEFAULT_URL, Http
from statelog_schemas.api import reading
from statelog_schemas.api.fleet import GetAgents, GetAlerts
from statelog_schemas.api.health import GetStatus, PostSync, ServerStatus
from statelog_schemas.api.lag import Lag
from statelog_schemas.api.request import AnswerT, ApiRequest, given
from statelog_schemas.errors import BrokenChain
from statelog_schemas.state import values
from statelog_schemas.state.patch import Patch, decode_patch

REPLAY_SECONDS_MAX = 600.0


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


class History(
    AccessMethods,
    CausalityMethods,
    ComparingMethods,
    ConversationMethods,
    DirectiveMethods,
    IntegrityMethods,
    OnCallMethods,
    SearchMethods,
    SqlMethods,
    StreamMethods,
    TokenMethods,
):
    """Safe to share between threads. A read gives the exact answer, or raises an error that names the cause.

    With Kafka, the store is a moment behind the agents. sync() waits for it, and `lag` says how far
    behind it was at the last read. `on_behind` is called at each read for which it was, or may have been.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        token: str | None = None,
        *,
        timeout_seconds: float = REPLAY_SECONDS_MAX,
        on_behind: Callable[[Lag], object] | None = None,
    ) -> None:
        self._http = Http(url, token, timeout_seconds)
        self._last_read = threading.local()
        self._http.on_lag = partial(_note_lag, self._last_read, on_behind)

    @property
    def lag(self) -> Lag | None:
        """How far the store was behind at this thread's last read, even a failed one. None before any."""
        return getattr(self._last_read, "lag", None)

    @property
    def fleet(self) -> Fleet:
        """Rates, hot spots and field values across all agents."""
        return Fleet(self._http)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def sync(self, timeout: float = 30) -> None:
        """Return once every record that was delivered before this call can be read."""
        self._http.ask(PostSync(timeout_seconds=timeout))

    def status(self) -> ServerStatus:
        """The server's mode, why it is not ready if it is not, and each part's counters and lag."""
        return self._http.ask(GetStatus())

    def ask(self, request: ApiRequest[AnswerT], *, fresh: bool = False) -> AnswerT:
        """Send any request of statelog_schemas.api, and return its answer as the route gives it.

        Values stay in logged form and times stay text, so the answer can be passed on as JSON.
        With `fresh`, the server first waits as sync() does.
        """
        return self._http.ask(request, fresh=fresh)

    def ask_all(self, request: pages.PagedRequest, limit: int | None = None) -> list[Any]:
        """As ask(), for the items of all the pages of a list, or the first `limit` of them.

        Of a log or a blame they are the latest `limit`, oldest first.
        """
        return pages.all_items(self._http, request, limit)

    def state(
        self, agent_id: str, version: int | None = None, *, path: str = "", **when: Unpack[When]
    ) -> Any:
        """The state at a moment as a plain value, or the value at a JSON Pointer in it."""
        found = self.ask(reading.GetState(agent=agent_id, path=path, **_moment(version, when)))
        return values.decode(found["state"])

    def diff(self, agent_id: str, start: int | Time, end: int | Time = "latest") -> Patch:
        """The RFC 6902 patch between two points.

        Each is a version, a time, "latest", or text such as "checkpoint:paid" or "before-cause:call_1".
        """
        found = self.ask(reading.GetDiff(agent=agent_id, start=_text(start), end=_text(end)))
        return decode_patch(cast(Patch, found["patch"]))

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
        found = self.ask_all(reading.GetBlame(agent=agent_id, path=path, **_moment(version, when)), limit)
        return [results.change_of(change) for change in found]

    def annotate(
        self, agent_id: str, version: int | None = None, *, depth: int | None = None, **when: Unpack[When]
    ) -> list[Field]:
        """Each field of the state, down to a depth, with the last change to it."""
        found = self.ask(reading.GetAnnotate(agent=agent_id, depth=depth, **_moment(version, when)))
        return [results.field_of(field) for field in found["fields"]]

    def bisect(
        self, agent_id: str, expression: str, *, first: int | None = None, last: int | None = None
    ) -> LogEntry | None:
        """The first record after which a CEL expression holds, such as "state.risk > 0.8"."""
        found = self.ask(reading.GetBisect(agent=agent_id, expression=expression, first=first, last=last))
        return results.entry_of(found["record"]) if found["record"] else None

    def log(self, agent_id: str, first: int = 0, last: int | None = None) -> Iterator[LogEntry]:
        """The agent's records, oldest first, fetched as they are needed."""
        request = reading.GetLog(agent=agent_id, limit=pages.PAGE_ITEMS, newest=False, **given(last=last))
        following: int | None = first
        while following is not None:
            page = self.ask(replace(request, first=following))
            for record in page["records"]:
                if problem := record["problem"]:
                    raise BrokenChain(**problem)
                yield results.entry_of(record)
            following = page["next"]

    def agents(
        self, search: str = "", *, type: str | None = None, tags: Mapping[str, str] | None = None
    ) -> list[dict[str, Any]]:
        """Rows of the view `agents`, by id. `search` is looked for in ids, types and tags."""
        found = self.ask_all(GetAgents(search=search, agent_type=type, tag=tag_pairs(tags), order="id"))
        return [{**agent, "time": datetime.fromisoformat(agent["time"])} for agent in found]

    def alerts(self, agent_id: str | None = None, **filters: Unpack[AlertFilters]) -> list[StoredAlert]:
        """Each alert once, with its latest status, in the order in which they began."""
        found = self.ask_all(GetAlerts(**alert_fields(filters), agent=agent_id))
        # A new alert can push one from a page onto the next.
        return [results.alert_of(alert) for alert in {alert["id"]: alert for alert in found[::-1]}.values()]


def _note_lag(last_read: threading.local, on_behind: Callable[[Lag], object] | None, lag: Lag) -> None:
    last_read.lag = lag
    if on_behind and lag.records != 0:
        on_behind(lag)


def _moment(version: int | None, when: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := when.keys() - When.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return {"version": version, **{name: _text(value) for name, value in when.items()}}


def _text(value: Any) -> Any:
    if isinstance(value, StoredAlert):
        return value.id
    return time_text(value)
