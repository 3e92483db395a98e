"""The records and alerts of many agents as a stream: those that are stored, or those that are to come."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from statelog.history.arguments import Time
from statelog.http import Http
from statelog_schemas.api.fleet import GetRecordsByTime, GetTailAlerts, GetTailRecords, TailedRecord
from statelog_schemas.api.records import AlertJson
from statelog_schemas.api.request import ApiRequest
from statelog_schemas.errors import Unavailable
from statelog_schemas.record import Record, decode_batch
from statelog_schemas.times import now_us, parse_time

POLL_SECONDS = 0.3

# Called once when the server stops answering.
OnOutage = Callable[[Unavailable], object]


class StreamMethods:
    _http: Http

    def tail(
        self, agent_id: str | None = None, *, type: str | None = None, on_outage: OnOutage | None = None
    ) -> Iterator[TailedRecord]:
        """Each record that is stored after this call, for ever, as the route's JSON.

        If the server goes away later, it is waited for, and nothing is skipped.
        """
        request = GetTailRecords(agent=agent_id, agent_type=type)
        request.cursor = self._http.ask(request)["cursor"]
        return (record for page in _polled(self._http, request, on_outage) for record in page["records"])

    def tail_alerts(
        self, agent_id: str | None = None, *, type: str | None = None, on_outage: OnOutage | None = None
    ) -> Iterator[AlertJson]:
        """As tail(), for each alert that begins or changes its status."""
        request = GetTailAlerts(agent=agent_id, agent_type=type)
        start = self._http.ask(request)
        request.cursor = start["cursor"]
        return _new_alerts(start["alerts"], _polled(self._http, request, on_outage))

    def records(
        self, agents: str | Iterable[str] = (), *, type: str | None = None, until: Time = "now"
    ) -> Iterator[Record]:
        """The stored records of up to 100 agents, or of all, in order of time. Hashes are not checked."""
        named = [agents] if isinstance(agents, str) else list(agents)
        request = GetRecordsByTime(agent=named, agent_type=type, until_us=max(0, parse_time(until, now_us())))
        while page := decode_batch(self._http.ask(request)):
            yield from page
            last_us = page[-1].time_us
            seen_before = request.skip if last_us == request.since_us else 0
            request.skip = seen_before + sum(record.time_us == last_us for record in page)
            request.since_us = last_us


def _polled(http: Http, request: GetTailRecords | GetTailAlerts, on_outage: OnOutage | None) -> Iterator[Any]:
    answering = True
    while True:
        page: Any = {}
        try:
            page = http.ask(cast(ApiRequest[Any], request))
        except Unavailable as outage:
            if answering and on_outage:
                on_outage(outage)
            answering = False
        else:
            answering, request.cursor = True, page["cursor"]
            yield page
        if not page.get("more"):
            time.sleep(POLL_SECONDS)


def _new_alerts(before: list[AlertJson], pages: Iterator[Any]) -> Iterator[AlertJson]:
    """Each page of alerts overlaps the one before it."""
    for page in pages:
        known = {(alert["id"], alert["status"]) for alert in before}
        before = page["alerts"]
        yield from (alert for alert in before if (alert["id"], alert["status"]) not in known)
