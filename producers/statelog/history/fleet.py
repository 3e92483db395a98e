"""Views of all agents at once, as `history.fleet`."""

from typing import Any

from statelog.history.arguments import Time, time_text
from statelog.history.pages import all_items
from statelog.http import Http
from statelog_schemas.api import fleet as api
from statelog_schemas.api.request import given
from statelog_schemas.state import jsontext, values


class Fleet:
    """Rows are dicts, as the routes give them: times are ISO 8601 text, and values are JSON text.

    `since` and `until` are inclusive, and `type` keeps to the agents of one type.
    """

    def __init__(self, http: Http) -> None:
        self._http = http

    def rate(
        self,
        since: Time | None = "1h ago",
        until: Time | None = None,
        *,
        type: str | None = None,
        step_seconds: int | None = None,
    ) -> api.RateAnswer:
        """The records in each step of time, by agent type. Steps without any are left out."""
        return self._http.ask(api.GetRate(**_range(since, until, type), step_seconds=step_seconds))

    def top_mutators(
        self,
        since: Time | None = "1h ago",
        until: Time | None = None,
        *,
        type: str | None = None,
        limit: int = 20,
    ) -> list[api.MutatorRow]:
        """The agents that wrote the most records."""
        return self._http.ask(api.GetTopMutators(**_range(since, until, type), limit=limit))["rows"]

    def hot_paths(
        self,
        since: Time | None = "1h ago",
        until: Time | None = None,
        *,
        type: str | None = None,
        limit: int = 20,
    ) -> list[api.HotPathRow]:
        """The paths that changed most often, with * for a number."""
        return self._http.ask(api.GetHotPaths(**_range(since, until, type), limit=limit))["rows"]

    def delta_sizes(
        self,
        since: Time | None = "1h ago",
        until: Time | None = None,
        *,
        type: str | None = None,
        limit: int = 20,
    ) -> list[api.DeltaSizeRow]:
        """The bytes of old and new values in each change, by agent type."""
        return self._http.ask(api.GetDeltaSizes(**_range(since, until, type), limit=limit))["rows"]

    def usage(
        self,
        since: Time | None = None,
        until: Time | None = None,
        *,
        by: str = "model",
        type: str | None = None,
        order: api.UsageOrder = "cost",
        limit: int = 100,
    ) -> list[api.UsageRow]:
        """Calls, tokens, cost and runs by model, type, family, agent, tag or tags.NAME, the highest first.

        By "fleet" there is one row for all of them.
        """
        request = api.GetUsage(**_range(since, until, type), by=by, order=order, limit=limit)
        return self._http.ask(request)["rows"]

    def types(self, *, limit: int = 1000) -> list[api.TypeRow]:
        """Every type of agent with the number of its agents, the commonest first."""
        return self._http.ask(api.GetTypes(limit=limit))["rows"]

    def quiet(
        self, since: Time = "10m ago", *, type: str | None = None, limit: int = 100
    ) -> list[api.LatestRow]:
        """The agents that have not ended and have written nothing since a time, the latest to write first."""
        return self._http.ask(api.GetQuiet(since=time_text(since), agent_type=type, limit=limit))["rows"]

    def held(
        self,
        path: str,
        value: Any,
        since: Time | None = None,
        until: Time | None = None,
        *,
        type: str | None = None,
        limit: int = 1000,
    ) -> api.HeldAnswer:
        """Every agent whose field held a value at some time in a range. A * in the path matches any key.

        For one moment, give it as both `since` and `until`.
        """
        text = jsontext.dumps(values.encode(value))
        return self._http.ask(api.GetHeld(path=path, value=text, **_range(since, until, type), limit=limit))

    def durations(
        self, path: str, since: Time | None = None, until: Time | None = None, *, type: str | None = None
    ) -> api.DurationsAnswer:
        """How long a field kept each value, and how long before each next one."""
        return self._http.ask(api.GetDurations(path=path, **_range(since, until, type)))

    def changed(self, *, cause: str | None = None, trace: str | None = None) -> list[api.ChangedRow]:
        """Every op that one call or one trace made, in any agent. Give the cause's id or the trace's."""
        return all_items(self._http, api.GetChanged(cause=cause, trace=trace))


def _range(since: Time | None, until: Time | None, agent_type: str | None) -> dict[str, Any]:
    return given(since=time_text(since), until=time_text(until), agent_type=agent_type)
