"""One round of turning buffered spans into records. It changes nothing but the traces that it is given."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from statelog_schemas.errors import BrokenChain
from statelog_schemas.messages.principals import SERVER
from statelog_schemas.record.marks import RUN, Family
from statelog_schemas.record.masking import DEFAULT_SECRETS, WideSecrets
from statelog_schemas.teams import WHOLE_FLEET, Team
from statelog_server.ingest.changes import JsonChange, Tip, extended
from statelog_server.ingest.otlp import team_traces
from statelog_server.ingest.otlp.buffer import BufferedTrace
from statelog_server.ingest.otlp.narrating import SOURCE, SOURCE_TAG, Narrator, TracedAgent
from statelog_server.ingest.otlp.placing import Trace
from statelog_server.ingest.otlp.spans import TracedSpan
from statelog_server.ingest.otlp.transcript import Transcript

SECRETS = WideSecrets(DEFAULT_SECRETS)
# A run is stopped if its trace gets no span for this long.
ABANDONED_US = 3600 * 10**6
# Put before the id of a conversation when an agent of another writer has that id.
BESIDE = "otlp/"

# An agent's latest record, or None if it was erased.
TipOf = Callable[[str], Tip | None]


class Round:
    """All its traces are those of one team. `is_foreign` says whether an id is taken outside that team."""

    def __init__(
        self,
        tip_of: TipOf,
        writer_id: str,
        secrets: WideSecrets = SECRETS,
        team: Team = WHOLE_FLEET,
        is_foreign: Callable[[str], bool] = lambda agent_id: False,
    ) -> None:
        self._team, self._is_foreign = team, is_foreign
        self._tip_of, self._writer_id, self._secrets = tip_of, writer_id, secrets
        self._tips: dict[str, Tip] = {}
        self.messages: list[bytes] = []
        # For each message, who posted the span that it tells of.
        self.principals: list[str] = []

    def log(
        self,
        buffered: Sequence[BufferedTrace],
        find: Callable[[BufferedTrace, str], TracedSpan | None],
        now_us: int,
        wait_us: int | None,
    ) -> None:
        """A span whose ancestors are missing waits for `wait_us` from its arrival. With None, none waits."""
        traces, abandoned, lookups = [], set(), {}
        for each in buffered:
            fresh = {span.id: span for span in each.unlogged}
            trace_id = team_traces.plain_id(each.id)
            lookup = lookups[trace_id] = cache(partial(_either, fresh, partial(find, each)))
            traces.append(trace := Trace(trace_id, lookup, each.unlogged, each.memory))
            if wait_us is not None and not each.is_cut:
                each.due_us = _hold(trace, each.arrivals_us, now_us, wait_us)
            if now_us >= each.touched_us + ABANDONED_US:
                abandoned.add(trace_id)
        for change in Narrator(self._agent).changes(traces, abandoned):
            span = lookups[change.fields["trace_id"]](change.fields["span_id"])
            self._build(change, span.principal if span else SERVER)
        for each, trace in zip(buffered, traces, strict=True):
            each.logged = trace.fresh
            if each.is_cut:
                each.due_us = now_us
            elif each.due_us is None and trace.id not in abandoned and trace.memory.has_running():
                each.due_us = each.touched_us + ABANDONED_US

    def give_up(self, trace: BufferedTrace, error: Exception, now_us: int) -> None:
        """Drop the trace's waiting spans, and raise the alert Unlogged on an agent with the trace's id."""
        trace.logged, trace.due_us = trace.unlogged, now_us
        if not trace.unlogged:
            trace.due_us = None
        elif agent := self._agent(trace_id := team_traces.plain_id(trace.id)):
            reason = f"{len(trace.unlogged)} spans could not be logged. {type(error).__name__}: {error}"
            fields = {"unlogged": reason, "trace_id": trace_id}
            self._build(JsonChange(agent_id=agent.id, tags={SOURCE_TAG: SOURCE}, fields=fields))

    def _build(self, change: JsonChange, principal: str = SERVER) -> None:
        before = self._tips[change.agent_id]
        if self._team.is_limited:
            change = team_traces.covered(change, before.record, self._team)
        if (tip := extended(before, change, self._secrets, self._writer_id)) is not before:
            self._tips[change.agent_id] = tip
            self.messages.append(tip.message)
            self.principals.append(principal)

    def _agent(self, agent_id: str) -> TracedAgent | None:
        beside = (team_traces.own_prefix(self._team) if self._team.is_limited else BESIDE) + agent_id
        for name in (agent_id, beside):
            if name not in self._tips and self._is_foreign(name):
                continue
            try:
                tip = self._tips.get(name) or self._tip_of(name)
            except BrokenChain:
                if name != agent_id:
                    raise
                continue
            if tip is None:
                return None
            if (last := tip.record) is None:
                self._tips[name] = tip
                return TracedAgent(id=name)
            if last.tags.get(SOURCE_TAG) == SOURCE and type(tip.head.state) is dict:
                self._tips[name] = tip
                family, transcript = Family.of(name, last.ext), Transcript(tip.head.state)
                return TracedAgent(
                    id=name, version=last.version, time_us=last.time_us, family=family, transcript=transcript
                )
            if RUN in last.ext and not last.imported:
                # An adapter logs this conversation's runs.
                return None
        raise BrokenChain(f"Other writers have the agents {agent_id!r} and {beside!r}.")


def _either(
    fresh: dict[str, TracedSpan], find: Callable[[str], TracedSpan | None], span_id: str
) -> TracedSpan | None:
    return fresh.get(span_id) or find(span_id)


def _hold(trace: Trace, arrivals_us: dict[str, int], now_us: int, wait_us: int) -> int | None:
    """Hold back the spans that may yet be placed better, and return when the first has waited enough.

    Those that ended after them wait too, so that the records are in order.
    """
    spans = sorted(trace.fresh, key=lambda span: (span.end_us, span.start_us))
    last_model_us = max((span.start_us for span in spans if span.role == "model"), default=0)
    trace.fresh, deadlines_us = [], []
    for span in spans:
        until_us = 0
        if span.may_wait and last_model_us < span.end_us and not trace.agent_span(span):
            until_us = arrivals_us[span.id] + ABANDONED_US
        elif trace.held or (span.is_news and not trace.is_rooted(span)):
            until_us = arrivals_us[span.id] + wait_us
        if until_us > now_us:
            trace.held[span.id] = span
            deadlines_us.append(until_us)
        else:
            trace.fresh.append(span)
    return min(deadlines_us, default=None)
