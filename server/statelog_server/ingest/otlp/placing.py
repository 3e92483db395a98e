"""Which run a span belongs to.

A run is opened by the outermost span of a framework, by the outermost one inside a tool call, or by an agent
inside another that has not handed over to it. The last two are runs of child agents. Calls outside any
framework make up one run, which the trace's root opens.

That needs a span's ancestors, and they end after it. While some are missing, the span's own attributes and
messages decide. Whatever was decided stands, and the ancestors are tied to that run once they have come.
"""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import islice

from statelog_schemas.state.jsontext import Json
from statelog_server.ingest.otlp.spans import TracedSpan

ANCESTORS_MAX = 128
# How many runs, and entries of each other kind, are remembered for one trace. The oldest go first.
REMEMBERED_MAX = 2000
# How many of a trace's latest runs are considered for a span whose ancestors are missing.
CANDIDATES_MAX = 100
NAME_BYTES_MAX = 150


@dataclass(kw_only=True)
class TracedRun:
    """What is remembered of a run between its spans. It holds nothing that was said."""

    key: str
    # The key of the run that started this one.
    parent: str = ""
    conversation: str = ""
    # The agent that is at work now. It is empty if that is unknown.
    agent: str = ""
    handed_over_us: int = 0
    agent_type: str = ""
    start_us: int
    end_us: int = 0
    # The id of the span that opens it, once that is known.
    opener: str = ""
    # The ids of its first and its latest span, from which the opener is sought until then.
    witnesses: list[str] = field(default_factory=list)
    # The id and the name of each tool call that the model has asked for and that has not ended.
    requests: list[list[str]] = field(default_factory=list)
    # Whether it was logged by the SDK, or its agent was erased.
    is_skipped: bool = False

    # The rest is the narrator's.
    agent_id: str = ""
    run_id: str = ""
    status: str = ""
    has_input: bool = False
    has_model_call: bool = False
    has_answer: bool = False
    waits: bool = False
    # When its last tool to be cancelled ended.
    cancelled_us: int = 0
    # The id of the agent's span that ended last, whose failure is that of the run.
    last_agent_span: str = ""

    @property
    def is_open(self) -> bool:
        return not self.end_us


@dataclass(kw_only=True)
class TraceMemory:
    runs: dict[str, TracedRun] = field(default_factory=dict)
    # The key of the run that each of these spans opens, or that was chosen for the spans beneath it.
    places: dict[str, str] = field(default_factory=dict)
    # For each span that describes a logged call again, by role and id: that call's key if it lacks tokens.
    wrappers: dict[str, str] = field(default_factory=dict)
    # The names of the agents that were handed over to.
    successors: dict[str, bool] = field(default_factory=dict)
    # The key of the run that has asked each open question, by the question's id.
    asked: dict[str, str] = field(default_factory=dict)
    # Whether the SDK has noted itself on a span that is not a tool's.
    has_logged_work: bool = False

    def has_running(self) -> bool:
        return any(run.status == "running" and not run.is_skipped for run in self.runs.values())

    def erase(self, agent_ids: Collection[str]) -> None:
        for run in self.runs.values():
            if run.agent_id in agent_ids:
                run.agent_id, run.is_skipped, run.requests = "", True, []
            if run.conversation in agent_ids:
                run.conversation = ""

    def as_json(self) -> dict[str, Json]:
        for entries in (self.runs, self.places, self.wrappers, self.successors, self.asked):
            # The first entry is usually about the outermost run, which lasts longest.
            for key in list(entries)[1 : max(1, len(entries) + 1 - REMEMBERED_MAX)]:
                del entries[key]
        return vars(self) | {"runs": {key: vars(run) for key, run in self.runs.items()}}

    @classmethod
    def from_json(cls, given: dict[str, Json]) -> "TraceMemory":
        runs = {key: TracedRun(**run) for key, run in given["runs"].items()}
        return replace(cls(**given), runs=runs)


class Trace:
    """`find` gives any span of the trace that has come. Those in `fresh` have not been logged yet."""

    def __init__(
        self,
        trace_id: str,
        find: Callable[[str], TracedSpan | None],
        fresh: list[TracedSpan],
        memory: TraceMemory,
    ) -> None:
        self.id, self.find, self.fresh, self.memory = trace_id, find, fresh, memory
        # Spans that have come, and that are to be logged in a later round.
        self.held: dict[str, TracedSpan] = {}
        memory.has_logged_work |= any(span.is_logged and span.role != "tool" for span in fresh)
        memory.successors |= {span.name: True for span in fresh if span.role == "handoff"}
        # The first conversation that is named inside each outermost span, in case that names none itself.
        self._inner_conversations: dict[str, str] = {}
        # The same for each agent's name, and under "" for any. Google ADK names none on a tool's span.
        self._agent_conversations: dict[str, str] = {}
        for span in sorted(fresh, key=lambda span: (span.start_us, span.id)):
            if span.conversation and len(levels := self._levels(self.path(span))) == 1:
                self._inner_conversations.setdefault(_opener(levels[0]).id, span.conversation)
                for name in (span.agent, ""):
                    self._agent_conversations.setdefault(name, span.conversation)

    def path(self, span: TracedSpan) -> list[TracedSpan]:
        """The span's known ancestors, the outermost first, and then the span."""
        path = {span.id: span}
        while span.parent_id and span.parent_id not in path and len(path) < ANCESTORS_MAX:
            if (parent := self.find(span.parent_id)) is None:
                break
            path[parent.id] = span = parent
        return list(reversed(path.values()))

    def is_rooted(self, span: TracedSpan) -> bool:
        """Whether all its ancestors have come. Those in another service may never come, and do not count."""
        return _is_root(self.path(span)[0])

    def agent_span(self, span: TracedSpan) -> str:
        """The id of the nearest agent's span around it, if that has come."""
        return next((each.id for each in reversed(self.path(span)) if each.role == "agent"), "")

    def tie_openers(self) -> list[TracedRun]:
        """Find the spans that open the runs which were placed without them, and return those runs."""
        tied = []
        for run in [run for run in self.memory.runs.values() if not run.opener]:
            for witness in filter(None, map(self.find, run.witnesses)):
                levels = self._levels(path := self.path(witness))
                if len(levels) == 1 and not _is_root(path[0]):
                    self.memory.places.setdefault(path[0].parent_id, run.key)
                opener = self._known_opener(levels, len(levels) - 1)
                if opener and _begins(opener, run):
                    self.memory.places.setdefault(opener.id, run.key)
                    run.opener = run.opener or opener.id
            tied += [run] if run.opener else []
        return tied

    def place(self, span: TracedSpan, may_open: bool) -> TracedRun | None:
        """The span's run. If that has not begun, it does so only if `may_open`."""
        path, run = self.path(span), None
        levels = self._levels(path)
        for depth, level in enumerate(levels):
            opener = self._known_opener(levels, depth)
            found = self._remembered(level, opener, bool(depth))
            if found is None and not depth:
                found = self._likely(level, opener)
            if found is None and not may_open:
                return None
            run = found or self._opened(level, opener, run)
            if opener:
                self.memory.places.setdefault(opener.id, run.key)
                # One that began later is a sub-agent's, whose calls were taken for this run's.
                if not run.opener and _begins(opener, run):
                    run.opener = opener.id
            elif not run.opener:
                self.memory.places.setdefault(level[0].parent_id, run.key)
                run.witnesses = [*run.witnesses[:1], level[-1].id]
        return run

    def is_logged(self, span: TracedSpan) -> bool:
        path = self.path(span)
        return any(each.is_logged for each in path) or (self.memory.has_logged_work and not _is_root(path[0]))

    def child_id(self, run: TracedRun, family: str) -> str:
        name = (run.agent_type or "agent").encode()[:NAME_BYTES_MAX].decode(errors="ignore")
        return f"{family}/{name}-{_digest(self.id, run.key)[:12]}"

    def _levels(self, path: list[TracedSpan]) -> list[list[TracedSpan]]:
        """The path in pieces, one for each run."""
        levels: list[list[TracedSpan]] = [[]]
        agent, is_in_tool = "", False
        for span in path:
            if span.role in ("agent", "step"):
                is_other = span.role == "agent" and agent not in ("", span.name)
                if is_in_tool or (is_other and span.name not in self.memory.successors):
                    levels.append([])
                    agent, is_in_tool = "", False
                agent = span.name if span.role == "agent" else agent
            is_in_tool |= span.role == "tool"
            levels[-1].append(span)
        return levels

    def _known_opener(self, levels: list[list[TracedSpan]], depth: int) -> TracedSpan | None:
        level = levels[depth]
        if depth or _is_root(level[0]):
            return _opener(level)
        # Beneath a missing span, a step may be one of many. An agent is a run, unless it has handed over.
        return (
            None if self.memory.successors else next((each for each in level if each.role == "agent"), None)
        )

    def _remembered(
        self, level: list[TracedSpan], opener: TracedSpan | None, is_inner: bool
    ) -> TracedRun | None:
        conversation = _conversation(level)
        ids = [each.id for each in level if each is opener or each.role == "agent"]
        if opener is None:
            ids += [*(each.id for each in reversed(level)), level[0].parent_id]
        elif opener.role == "other":
            ids.insert(0, _digest(opener.id, conversation))
        for span_id in ids:
            run = self.memory.runs.get(self.memory.places.get(span_id, span_id))
            # Calls of several conversations may share a parent that is no framework's.
            if run and (
                is_inner or (opener and opener.role != "other") or _agree(conversation, run.conversation)
            ):
                return run
        return None

    def _around(self, level: list[TracedSpan]) -> list[TracedRun]:
        """The runs that the spans may be part of, the latest first."""
        span, runs = level[-1], self.memory.runs.values()
        recent = list(islice(reversed(runs), CANDIDATES_MAX))
        outermost = [] if len(runs) == len(recent) else [next(iter(runs))]
        return [
            run
            for run in (*recent, *outermost)
            if run.is_open or run.start_us <= span.start_us <= span.end_us <= run.end_us
        ]

    def _likely(self, level: list[TracedSpan], opener: TracedSpan | None) -> TracedRun | None:
        span, conversation, agent = level[-1], _conversation(level), _agent(level)
        fitting = [
            run
            for run in self._around(level)
            if _agree(conversation, run.conversation)
            and _agree(agent, run.agent)
            and (
                opener is None or (not run.opener and _begins(opener, run) and run.start_us <= opener.end_us)
            )
        ]
        for run in fitting:
            if any(_concerns(span, call_id, name) for call_id, name in run.requests):
                return run
        # A model that is called while a run waits for its tools, and is told nothing of them, is another's.
        is_new = span.role == "model" and bool(span.prompt)
        return next((run for run in fitting if not (is_new and run.requests)), None)

    def _opened(
        self, level: list[TracedSpan], opener: TracedSpan | None, parent: TracedRun | None
    ) -> TracedRun:
        conversation, first = _conversation(level), opener or _opener(level)
        if parent is None:
            conversation = conversation or self._inner_conversations.get(_opener(level).id, "")
            if not _is_root(level[0]):
                conversation = conversation or self._agent_conversations.get(_agent(level), "")
            if level[0].parent_id:
                parent = self._likely_parent(level, conversation)
        key = first.id if first.id not in self.memory.runs else _digest(first.id, conversation)
        service = next((each.tags["service"] for each in level if "service" in each.tags), "")
        step = opener.name if opener and opener.role == "step" else ""
        named = next((each.agent for each in level if each.agent), "")
        run = self.memory.runs[key] = TracedRun(
            key=key,
            parent=parent.key if parent else "",
            conversation=conversation,
            agent=_agent(level),
            agent_type=named or ((step or service) if parent else (service or step)),
            start_us=first.start_us,
            opener=opener.id if opener else "",
        )
        return run

    def _likely_parent(self, level: list[TracedSpan], conversation: str) -> TracedRun | None:
        says_so = any(each.is_nested for each in level)
        earlier = [
            run
            for run in self._around(level)
            if run.start_us <= level[-1].start_us and (says_so or _agree(conversation, run.conversation))
        ]
        busy = next((run for run in earlier if run.requests), None)
        return busy or next(reversed(earlier), None)


def _digest(*texts: str) -> str:
    return hashlib.sha256(" ".join(texts).encode()).hexdigest()[:16]


def _is_root(span: TracedSpan) -> bool:
    return not span.parent_id or span.has_remote_parent


def _begins(opener: TracedSpan, run: TracedRun) -> bool:
    return opener.start_us <= run.start_us


def _opener(level: list[TracedSpan]) -> TracedSpan:
    outermost = next((each for each in level if each.role != "other"), level[0])
    return level[0] if outermost.is_call else outermost


def _conversation(level: list[TracedSpan]) -> str:
    """A framework's own comes before that of a web request around it."""
    named = sorted((each for each in level if each.conversation), key=lambda each: each.role == "other")
    return named[0].conversation if named else ""


def _agent(level: list[TracedSpan]) -> str:
    return next((each.agent for each in reversed(level) if each.agent), "")


def _agree(one: str, other: str) -> bool:
    return not one or not other or one == other


def _concerns(span: TracedSpan, call_id: str, name: str) -> bool:
    """Whether the span carries out this request of a model, or tells a model of its result."""
    if span.role == "model":
        return any(each["role"] == "tool" and _agree(each["tool_call_id"], call_id) for each in span.prompt)
    return span.name == name and _agree(span.call_id, call_id)
