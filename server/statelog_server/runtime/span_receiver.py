"""From spans that were posted to records in the pipeline. The order of the durable steps:

1. The spans enter the buffer, and only then is the request answered. A repeat is known there by its ids.
2. One transaction marks spans as logged and puts their records in the outbox.
3. The pipeline takes the records, and the outbox is cleared.

A crash before step 2 ends means that the records are made anew. One after it means that the very same records
are sent again, which does no harm. The outbox is always sent before more records are made.
"""

import logging
import os
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial

from statelog_schemas import times
from statelog_schemas.errors import Conflict, InvalidInput, Unavailable
from statelog_schemas.record import decode_record
from statelog_schemas.record.masking import SecretMemories, WideMasker, WideSecrets
from statelog_schemas.teams import WHOLE_FLEET, Team
from statelog_server.auth.ownership import Ownership
from statelog_server.ingest.active import ActiveAgents
from statelog_server.ingest.changes import Tip
from statelog_server.ingest.expired_ids import ExpiredIds
from statelog_server.ingest.otlp.buffer import SpanBuffer
from statelog_server.ingest.otlp.rounds import SECRETS, Round
from statelog_server.ingest.otlp.spans import TracedSpan
from statelog_server.ingest.otlp.team_traces import kept_apart, team_of_trace
from statelog_server.runtime.pipeline import Pipeline
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED

logger = logging.getLogger(__name__)

# Exporters give up on a request after 10 s.
ANSWER_SECONDS_MAX = 5.0
STORED_SECONDS_MAX = 30.0
POLL_SECONDS = 0.25
RETRY_SECONDS = 1.0


class SpanReceiver:
    """Thread-safe. One thread must be in run()."""

    def __init__(
        self,
        buffer: SpanBuffer,
        pipeline: Pipeline,
        store: Store,
        active: ActiveAgents,
        wait_us: int,
        secrets: WideSecrets = SECRETS,
        ownership: Ownership | None = None,
    ) -> None:
        wait_stored = partial(pipeline.wait_stored, STORED_SECONDS_MAX)
        self._ownership = ownership or Ownership(store.engine, wait_stored, None)
        self._buffer, self._pipeline, self._store, self._active = buffer, pipeline, store, active
        self._wait_us, self._writer_id = wait_us, os.urandom(8).hex()
        self._secrets, self._memories = secrets.with_marks((), in_state=True), SecretMemories()
        self._turn, self._progress = threading.Lock(), threading.Condition()
        # How many requests were taken, and for how many of them all that was due has been logged.
        self._taken = self._logged = 0
        self._is_stalled = False
        self._expired_ids = ExpiredIds(store, pipeline.publish)

    def take(self, spans: Sequence[TracedSpan], team: Team = WHOLE_FLEET) -> None:
        """They are durable on return, and usually those that need not wait are logged too."""
        if team.is_limited:
            spans = [replace(span, trace_id=kept_apart(span.trace_id, team)) for span in spans]
        erased = set(filter(self._is_erased, {span.conversation for span in spans if span.conversation}))
        for agent_id in erased:
            agent_type = team.types[0] if team.types else ""
            tags = {name: values[0] for name, values in team.tags}
            self._expired_ids.report(agent_id, agent_type, tags, times.now_us())
        kept = [
            span.outline().erased(erased) if span.conversation in erased else masked
            for span, masked in zip(spans, self._masked(spans, team), strict=True)
        ]
        self._buffer.add(kept, times.now_us())
        with self._progress:
            self._taken += 1
            self._progress.notify_all()
        self.wait_logged(ANSWER_SECONDS_MAX)

    def wait_logged(self, timeout_seconds: float) -> bool:
        """Whether the pipeline has all that is due of the spans so far. During an outage it does not wait."""
        with self._progress:
            taken = self._taken
            self._progress.wait_for(lambda: self._logged >= taken or self._is_stalled, timeout_seconds)
            return self._logged >= taken

    def run(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            taken, now_us = self._taken, times.now_us()
            try:
                with self._turn:
                    self._buffer.prune(now_us)
                    self._deliver()
                while not stopping.is_set() and self._log_due(now_us):
                    pass
            except Unavailable as outage:
                with self._progress:
                    if not self._is_stalled:
                        logger.warning("Spans are waiting to be logged: %s", outage)
                    self._is_stalled = True
                    self._progress.notify_all()
                stopping.wait(RETRY_SECONDS)
                continue
            with self._progress:
                self._logged, self._is_stalled = taken, False
                self._progress.notify_all()
                if self._taken == taken:
                    self._progress.wait(POLL_SECONDS)

    def forget(self, agent_ids: Collection[str]) -> None:
        """Call once their tombstones are known. Other agents' spans in the same traces are logged first."""
        with self._turn:
            self._deliver()
            trace_ids = self._buffer.traces_of(agent_ids)
            for trace_id in trace_ids:
                while self._log([trace_id], times.now_us(), wait_us=None):
                    pass
            self._buffer.erase(agent_ids, trace_ids)

    def _masked(self, spans: Sequence[TracedSpan], team: Team) -> list[TracedSpan]:
        """A span may quote a secret that only another span of its trace or its conversation names."""
        for span in spans:
            if span.conversation:
                self._memories.of(kept_apart(span.conversation, team), span.trace_id)
        maskers = [WideMasker(self._secrets, self._memories.of(span.trace_id)) for span in spans]
        masked = [(span.masked(each), each.learned) for span, each in zip(spans, maskers, strict=True)]
        return [
            span if learned == each.learned else span.masked(each)
            for (span, learned), each in zip(masked, maskers, strict=True)
        ]

    def _log_due(self, now_us: int) -> bool:
        with self._turn:
            if trace_ids := self._buffer.due(now_us):
                team = team_of_trace(trace_ids[0])
                self._log([each for each in trace_ids if team_of_trace(each) == team], now_us, self._wait_us)
        return bool(trace_ids)

    def _log(self, trace_ids: Sequence[str], now_us: int, wait_us: int | None) -> bool:
        """Returns whether a trace had more spans than a round takes."""
        team = team_of_trace(trace_ids[0])
        traces, making = self._buffer.traces(trace_ids), self._round(team)
        try:
            making.log(traces, self._buffer.span, now_us, wait_us)
            try:
                self._claim(making, team)
            except Conflict:
                # Another team has taken an id meanwhile. The second round goes beside it.
                traces, making = self._buffer.traces(trace_ids), self._round(team)
                making.log(traces, self._buffer.span, now_us, wait_us)
                self._claim(making, team)
        except Unavailable:
            raise
        except Exception as error:
            # No trace may keep another from being logged.
            if len(traces) > 1:
                for each in traces:
                    self._log([each.id], now_us, wait_us)
                return any(each.is_cut for each in traces)
            logger.exception("Spans of the trace %s cannot be logged.", traces[0].id)
            traces, making = self._buffer.traces([traces[0].id]), self._round(team)
            making.give_up(traces[0], error, now_us)
        self._buffer.settle(traces, making.messages, making.principals)
        self._deliver()
        return any(each.is_cut for each in traces)

    def _claim(self, making: Round, team: Team) -> None:
        """Make sure of the records' ids while the spans can still be told anew."""
        if team.is_limited:
            with self._ownership.admitted([*map(decode_record, making.messages)], team):
                pass

    def _round(self, team: Team) -> Round:
        wait_stored = cache(lambda: self._pipeline.wait_stored(STORED_SECONDS_MAX))
        return Round(
            lambda agent_id: self._tip(agent_id, wait_stored),
            self._writer_id,
            self._secrets,
            team,
            lambda agent_id: self._ownership.is_foreign(agent_id, team),
        )

    def _tip(self, agent_id: str, wait_stored: Callable[[], object]) -> Tip | None:
        if self._is_erased(agent_id):
            return None
        head, records = self._active.latest(agent_id, wait_stored)
        return Tip(head, records[-1]) if records else Tip()

    def _deliver(self) -> None:
        if messages := self._buffer.outbox():
            made = [(replace(decode_record(data), principal=principal), data) for data, principal in messages]
            erased = set(filter(self._is_erased, {record.agent_id for record, _ in made}))
            kept, team = [each for each in made if each[0].agent_id not in erased], self._buffer.outbox_team()
            while kept:
                try:
                    with self._ownership.admitted(records := [record for record, _ in kept], team):
                        self._pipeline.ingest(records, [message for _, message in kept])
                    break
                except (Conflict, InvalidInput) as refusal:
                    # Only if the id went to another team between a crash and this second try.
                    if "agent_id" not in refusal.facts:
                        raise
                    logger.error("Records that were made of spans are dropped. %s", refusal)
                    kept = [each for each in kept if each[0].agent_id != refusal.facts["agent_id"]]
            self._buffer.clear_outbox()

    def _is_erased(self, agent_id: str) -> bool:
        """The store is asked only to confirm a tombstone."""
        return all(
            self._store.first_kept([agent_id], refresh=refresh).get(agent_id) == ERASED
            for refresh in (False, True)
        )
