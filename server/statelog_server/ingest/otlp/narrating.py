"""Spans as changes to agents, in the order in which the spans ended.

The route gives each span once, a few at a time. It keeps each trace's memory in between, and all that is
needed of an agent is in its state. A file gives all its spans at once.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from statelog_schemas.record import Kind
from statelog_schemas.record.cause import Call, Usage
from statelog_schemas.record.marks import Family, RunMark, RunStatus
from statelog_schemas.record.model import Ref
from statelog_schemas.state.jsontext import Json
from statelog_server.ingest.changes import JsonChange
from statelog_server.ingest.otlp.messages import Message, bounded, text_of
from statelog_server.ingest.otlp.placing import Trace, TracedRun, TraceMemory
from statelog_server.ingest.otlp.spans import TracedSpan
from statelog_server.ingest.otlp.transcript import Transcript

# Every agent that is made from spans has this tag.
SOURCE_TAG, SOURCE = "source", "otlp"
ABANDONED = "The span that ends this run never came."
REFUSED = "The call was not approved."

_ENDS = ("succeeded", "failed", "stopped")


@dataclass(kw_only=True)
class TracedAgent:
    """An agent as the log has it so far."""

    id: str
    version: int = -1
    time_us: int = 0
    family: Family | None = None
    transcript: Transcript = field(default_factory=Transcript)


def changes_for(spans: Iterable[TracedSpan]) -> Iterator[JsonChange]:
    """For a complete set of spans. Neither their order nor their repeats make a difference.

    Each change gives one record. Its `parents` and `family` name other agents of the same changes.
    """
    by_trace: dict[str, dict[str, TracedSpan]] = defaultdict(dict)
    for span in spans:
        by_trace[span.trace_id].setdefault(span.id, span)
    traces = [
        Trace(trace_id, found.get, list(found.values()), TraceMemory())
        for trace_id, found in sorted(by_trace.items())
    ]
    return Narrator(lambda agent_id: TracedAgent(id=agent_id)).changes(traces)


class Narrator:
    """`load` gives the agent to write to for an id, or None if nothing is to be logged for it."""

    def __init__(self, load: Callable[[str], TracedAgent | None]) -> None:
        self._load = load
        self._agents: dict[str, TracedAgent | None] = {}

    def changes(self, traces: Iterable[Trace], abandoned: Collection[str] = ()) -> Iterator[JsonChange]:
        """Log the fresh spans of these traces. Runs that stay open in the `abandoned` ones are stopped."""
        tellings = [_Telling(trace, self._agent) for trace in traces]
        turns = [
            (
                each.done_us(span),
                -len(each.trace.path(span)),
                span.start_us,
                each.trace.id,
                span.id,
                each,
                span,
            )
            for each in tellings
            for span in each.trace.fresh
        ]
        for *_, telling, span in sorted(turns, key=lambda turn: turn[:5]):
            yield from telling.tell(span)
        for telling in tellings:
            yield from telling.finish(telling.trace.id in abandoned)

    def _agent(self, agent_id: str) -> TracedAgent | None:
        if agent_id not in self._agents:
            agent = self._agents[agent_id] = self._load(agent_id)
            if agent is not None:
                self._agents[agent_id] = self._agents.setdefault(agent.id, agent)
        return self._agents[agent_id]


class _Telling:
    """The fresh spans of one trace."""

    def __init__(self, trace: Trace, agent: Callable[[str], TracedAgent | None]) -> None:
        self.trace, self._memory, self._agent = trace, trace.memory, agent
        self._fresh = {span.id for span in trace.fresh}
        # Runs whose opener may have come before, and which nothing else would then end.
        self._touched = {run.key: run for run in trace.tie_openers()}
        self._inner: dict[str, list[TracedSpan]] = defaultdict(list)
        self._last_model_us: dict[str, int] = {}
        self._tool_starts_us: dict[str, list[int]] = defaultdict(list)
        for span in sorted(trace.fresh, key=lambda span: span.start_us):
            if span.role in ("tool", "handoff"):
                self._tool_starts_us[span.parent_id].append(span.start_us)
        for span in trace.fresh:
            for wrapper in self._wrappers(span):
                self._inner[wrapper.id].append(span)
        for span in (*trace.fresh, *trace.held.values()):
            if span.role == "model":
                for holder in ("", self.trace.agent_span(span)):
                    self._last_model_us[holder] = max(span.start_us, self._last_model_us.get(holder, 0))

    def done_us(self, span: TracedSpan) -> int:
        """When its work was done. Google ADK keeps a model's span open while its tools run."""
        starts_us = self._tool_starts_us.get(span.parent_id, []) if span.role == "model" else []
        at = bisect_right(starts_us, span.start_us)
        return min([span.end_us, *starts_us[at : at + 1]])

    def tell(self, span: TracedSpan) -> Iterator[JsonChange]:
        if span.may_wait and self._last_model_us.get(self.trace.agent_span(span), 0) < span.end_us:
            question = {"id": span.call_id, "name": span.name, "input": span.input}
            span = replace(span, waits=True, questions=[question])
        if not (span.is_news or span.id in self._memory.places):
            return
        if self.trace.is_logged(span):
            # An agent's span around logged calls would otherwise begin an empty run.
            if span.role == "model" and (run := self.trace.place(span, may_open=True)) and not run.run_id:
                run.is_skipped = True
            return
        if span.is_call and span.id in self._inner:
            return
        if (run := self.trace.place(span, may_open=span.is_news)) is None:
            return
        self._touched[run.key] = run
        self._follow(run, span)
        yield from self._begin(run, span)
        if (agent := self._agent_of(run)) is None:
            return
        yield from self._answers(run, agent, span)
        if span.waits:
            yield from self._questions(run, agent, span)
        elif span.is_call:
            yield from self._call(run, agent, span)
        elif span.usage and not run.has_model_call:
            remote = replace(span, name=span.usage["model"], input=None)
            yield from self._model(run, agent, remote, is_aside=False)
        if span.id == run.opener:
            yield from self._end(run, span)

    def finish(self, is_abandoned: bool) -> Iterator[JsonChange]:
        for run in self._touched.values():
            if run.opener not in self.trace.held and (opener := self.trace.find(run.opener)):
                yield from self._end(run, opener)
        for run in reversed(self._memory.runs.values() if is_abandoned else ()):
            if run.status == "running" and (agent := self._agent_of(run)):
                last = self.trace.find(run.witnesses[-1]) if run.witnesses else None
                last = last or TracedSpan(
                    trace_id=self.trace.id, id="", start_us=run.start_us, end_us=run.start_us
                )
                status: RunStatus = "waiting" if run.waits else "stopped"
                yield self._mark(run, agent, last, status, "" if run.waits else ABANDONED)

    def _wrappers(self, span: TracedSpan) -> list[TracedSpan]:
        """The spans around a call that describe the same call, the nearest first."""
        found = []
        for outer in reversed(
            self.trace.path(span)[:-1] if span.is_call and not span.is_failed_attempt else ()
        ):
            if outer.role == span.role and (span.role == "model" or _is_same_tool(outer, span)):
                found.append(outer)
            elif outer.role != "other" and not (outer.role == "step" and span.role == "model"):
                break
        return found

    def _follow(self, run: TracedRun, span: TracedSpan) -> None:
        """Note what helps to place later spans."""
        if span.role == "agent":
            run.last_agent_span = span.id
        elif span.role == "handoff":
            run.agent, run.requests, run.handed_over_us = "", [], span.end_us
        elif span.role == "tool":
            run.cancelled_us = max(run.cancelled_us, span.end_us * span.was_cancelled)
            fitting = [
                each for each in run.requests if each[1] == span.name and span.call_id in ("", each[0])
            ]
            if fitting:
                run.requests.remove(fitting[0])
        # The span of the model that asked for a hand-over may end after it.
        elif span.role == "model" and span.start_us >= run.handed_over_us and not self._is_aside(span):
            run.agent = span.agent or run.agent
            calls = [call for message in span.reply for call in message.get("tool_calls", ())]
            run.requests = [[call["id"], call["name"]] for call in calls[:100]]

    def _is_aside(self, span: TracedSpan) -> bool:
        """Whether a model's call is outside the conversation, as when a tool asks one by itself."""
        outer = [each.role for each in self.trace.path(span)[:-1] if each.role not in ("other", "model")]
        return outer[-1:] == ["tool"] or span.is_failed_attempt

    def _agent_of(self, run: TracedRun) -> TracedAgent | None:
        return None if run.is_skipped or not run.agent_id else self._agent(run.agent_id)

    def _begin(self, run: TracedRun, span: TracedSpan) -> Iterator[JsonChange]:
        """Log the start of the run, and of those that it is part of, unless that has been done."""
        unbegun: list[TracedRun] = []
        outer: TracedRun | None = run
        while outer and not (outer.run_id or outer.is_skipped or outer in unbegun):
            unbegun.append(outer)
            outer = self._memory.runs.get(outer.parent)
        for each in reversed(unbegun):
            yield from self._start(each, span, is_own=each is run)

    def _start(self, run: TracedRun, span: TracedSpan, is_own: bool) -> Iterator[JsonChange]:
        agent_id, kinship = run.conversation or self.trace.id, dict[str, Any]()
        if outer := self._memory.runs.get(run.parent):
            if (parent := self._agent_of(outer)) is None:
                run.is_skipped = True
                return
            family = (parent.family or Family(parent.id)).of_child()
            agent_id = self.trace.child_id(run, family.root)
            kinship = {"parents": [Ref(parent.id, parent.version)], "family": family}
        if (agent := self._agent(agent_id)) is None:
            run.is_skipped = True
            return
        run.agent_id, agent.family = agent.id, agent.family or kinship.get("family")
        opener, transcript = self.trace.find(run.opener), agent.transcript
        at = replace(opener or span, end_us=run.start_us, tags=span.tags)
        news = transcript.news_in(span.prompt if is_own else [])
        said = [each for each in news.latest if each["role"] == "user"]
        text = (opener.input if opener and not opener.is_call else None) or text_of(said[-1:]) or None
        waiting = _waiting(transcript)
        if waiting and (text is None or (opener and opener.answers)):
            run.run_id, run.status, run.has_input = waiting["run"], "running", True
            answers = self._answered(run, transcript, opener.answers if opener else {})
            yield self._change(run, agent, at, "resumed", answers, status="running", **kinship)
            return
        run.run_id, run.status = f"{self.trace.id}-{run.key}", "running"
        transcript.set("waiting", None)
        transcript.add([] if _is_known(span, agent) else [*news.history, *news.latest])
        if text and not (is_own and span.prompt) and transcript.messages[-1:] != [_user(text)]:
            transcript.add([_user(text)])
        # A child's task is its parent's tool call, and no user's input. A later span may still tell the text.
        run.has_input = bool(run.parent) or text is not None
        call = Call("user_input", input=text, key="" if run.has_input else _input_key(run))
        yield self._change(run, agent, at, "asked", [] if run.parent else [call], status="running", **kinship)

    def _call(self, run: TracedRun, agent: TracedAgent, span: TracedSpan) -> Iterator[JsonChange]:
        wrappers, seen = self._wrappers(span), self._memory.wrappers
        if (own := f"{span.role} {span.id}") in seen:
            # A span inside it was logged before this one came, and may have lacked the tokens.
            if seen[own] and _has_tokens(span.usage):
                yield self._tokens(run, agent, span, key := seen[own])
                seen.update({name: "" for name, logged in seen.items() if logged == key})
            return
        told = [each for each in wrappers if each.id not in self._fresh and each.id not in self.trace.held]
        if first := next((each for each in told if f"{each.role} {each.id}" not in seen), None):
            # A span around it came first, and was logged as the call.
            if _has_tokens(span.usage) and not _has_tokens(first.usage):
                yield self._tokens(run, agent, span, f"{self.trace.id}-{first.id}")
            return
        for outer in wrappers:
            # Several calls in one span are attempts, and what that span says may be of any of them.
            if (
                outer.id in self._fresh
                and sum(each.id not in self._inner for each in self._inner[outer.id]) == 1
            ):
                span = _merged(span, outer)
        if span.role == "model":
            key = "" if _has_tokens(span.usage) else f"{self.trace.id}-{span.id}"
            yield from self._model(run, agent, span, self._is_aside(span), key)
        else:
            key = ""
            yield self._tool(run, agent, span)
        # The span that is missing above it may turn out to be one more of the same call.
        path = self.trace.path(span)
        outer_ids = [each.id for each in wrappers]
        if (
            span.role == "model"
            and not span.is_failed_attempt
            and all(each.role in ("model", "other") for each in path)
            and path[0].parent_id
        ):
            outer_ids.append(path[0].parent_id)
        seen.update({f"{span.role} {outer_id}": key for outer_id in outer_ids})

    def _tokens(self, run: TracedRun, agent: TracedAgent, span: TracedSpan, key: str) -> JsonChange:
        """Add this span's tokens to a call that was logged without any."""
        call = Call("llm_call", span.name, usage=_usage(span), stage="ended", key=key)
        return self._change(run, agent, span, "counted", [call])

    def _model(
        self, run: TracedRun, agent: TracedAgent, span: TracedSpan, is_aside: bool, key: str = ""
    ) -> Iterator[JsonChange]:
        transcript, given, calls = agent.transcript, None, []
        if is_aside:
            given = {"system": span.system} if span.system else None
        else:
            if span.system and span.system != transcript.get("system"):
                given = {"system": span.system}
                transcript.set("system", span.system)
            news = transcript.news_in(span.prompt)
            said = [each for each in news.latest if each["role"] == "user"]
            if said and not (run.has_input or run.has_model_call):
                calls.append(Call("user_input", input=text_of(said[-1:]), stage="ended", key=_input_key(run)))
            transcript.add([] if _is_known(span, agent) else [*news.history, *news.latest, *span.reply])
        run.has_model_call = True
        output = _said(span.reply)
        call = Call("llm_call", span.name, span.call_id, given, span.error, output, _usage(span), key=key)
        at = replace(span, end_us=self.done_us(span))
        yield self._change(run, agent, at, "failed" if span.error else "answered", [call, *calls])

    def _tool(self, run: TracedRun, agent: TracedAgent, span: TracedSpan) -> JsonChange:
        if span.role == "handoff":
            call = Call("handoff", span.name, span.call_id, error=span.error)
            return self._change(run, agent, span, "handed over", [call])
        transcript, call_id, arguments = agent.transcript, span.call_id, span.input
        if request := transcript.request_for(span.name, call_id, arguments):
            call_id = call_id or str(request.get("id") or "")
            arguments = arguments if type(arguments) is dict else request.get("arguments")
            if not (call_id and transcript.has_result(call_id)):
                result = {"role": "tool", "tool_call_id": call_id, "content": span.error or span.output}
                transcript.add([result])
        # A tool that waited for approval and now runs has got it.
        approved = {each["id"]: True for each in _open_questions(transcript) if each["id"] == call_id}
        approvals = self._answered(run, transcript, approved)
        call = Call("tool_call", span.name, call_id, arguments, span.error, span.output, _usage(span))
        return self._change(run, agent, span, "failed" if span.error else "called", [*approvals, call])

    def _questions(self, run: TracedRun, agent: TracedAgent, span: TracedSpan) -> Iterator[JsonChange]:
        run.waits = True
        transcript, calls = agent.transcript, list[Call]()
        questions = _open_questions(transcript)
        open_ids = {each["id"] for each in questions}
        for question in span.questions:
            if not question["id"]:
                request = transcript.request_for(question["name"], "", question["input"]) or {}
                question = question | {"id": str(request.get("id") or span.id)}
            # An interrupt shows on each span that it passes through.
            if all(question["id"] not in ids for ids in (self._memory.asked, open_ids)):
                self._memory.asked[question["id"]] = run.key
                question = question | {"key": f"{self.trace.id}-{span.id}-{len(calls)}"}
                questions = [*questions[-99:], question]
                calls.append(_approval(question))
        transcript.set("waiting", {"run": run.run_id, "questions": questions})
        if calls:
            yield self._change(run, agent, span, "asked for approval", calls)

    def _answers(self, run: TracedRun, agent: TracedAgent, span: TracedSpan) -> Iterator[JsonChange]:
        if calls := self._answered(run, agent.transcript, span.answers):
            at = span if span.id == run.opener else replace(span, end_us=span.start_us)
            yield self._change(run, agent, at, "got an answer", calls)

    def _answered(self, run: TracedRun, transcript: Transcript, answers: dict[str, Json]) -> list[Call]:
        """Take the questions that these answer out of the state."""
        questions, is_decision = _open_questions(transcript), "" not in answers
        if not is_decision:
            # LangGraph resumes with the answer to an earlier question, or with several by their ids.
            earlier = [each["id"] for each in questions if self._memory.asked.get(each["id"]) != run.key]
            given, is_used, run.has_answer = answers[""], run.has_answer, True
            has_ids = type(given) is dict and any(key in earlier for key in given)
            answers = {} if is_used else given if has_ids else dict.fromkeys(earlier[:1], given)
        if done := [each for each in questions if each["id"] in answers]:
            left = [each for each in questions if each["id"] not in answers]
            transcript.set("waiting", transcript.get("waiting") | {"questions": left})
            # A question may also be answered within the run that asked it.
            if not left and any(self._memory.asked.get(each["id"]) == run.key for each in done):
                run.waits = False
        for each in done:
            self._memory.asked.pop(each["id"], None)
        calls = [replace(_approval(each), stage="ended", output=answers[each["id"]]) for each in done]
        # A tool that is refused never runs, and so gets no span.
        refused = [call for call in calls if is_decision and call.output is False]
        return [*calls, *(Call("tool_call", call.name, call.id, call.input, REFUSED) for call in refused)]

    def _end(self, run: TracedRun, opener: TracedSpan) -> Iterator[JsonChange]:
        run.end_us = opener.end_us
        if (agent := self._agent_of(run)) is None:
            return
        yield from self._answers(run, agent, opener)
        # The OpenAI Agents SDK marks the agent that failed, and not the workflow around it.
        last = self.trace.find(run.last_agent_span)
        ending = opener if opener.error or last is None else last
        status: RunStatus = "waiting" if run.waits else "succeeded"
        # pydantic-ai marks only the tool, if a run is cancelled while that works.
        if run.cancelled_us >= opener.end_us:
            status = "stopped"
        if ending.error:
            status = "stopped" if ending.was_cancelled else "failed"
        # What is kept of a call after it was logged no longer says how it ended.
        if status != run.status and not (opener.is_call and run.status in _ENDS):
            waiting = _waiting(agent.transcript)
            if waiting and waiting["run"] == run.run_id and status != "waiting":
                agent.transcript.set("waiting", None)
            yield self._mark(run, agent, opener, status, ending.error)

    def _mark(
        self, run: TracedRun, agent: TracedAgent, span: TracedSpan, status: RunStatus, error: str
    ) -> JsonChange:
        run.status = status
        return self._change(run, agent, span, status, [], status=status, error=error)

    def _change(
        self,
        run: TracedRun,
        agent: TracedAgent,
        span: TracedSpan,
        intent: str,
        calls: list[Call],
        status: RunStatus | None = None,
        error: str = "",
        **kinship: Any,
    ) -> JsonChange:
        is_new = agent.version < 0
        agent.version, agent.time_us = agent.version + 1, max(agent.time_us, span.end_us)
        # A child that has ended stays so, whatever comes late.
        kind: Kind = "end" if run.parent and run.status in _ENDS else "mutate"
        return JsonChange(
            agent_id=agent.id,
            patch=agent.transcript.take_patch(),
            kind=kind,
            intent=intent,
            cause=calls or None,
            agent_type=(run.agent_type or SOURCE) if is_new else "",
            tags={**span.tags, SOURCE_TAG: SOURCE},
            fields={
                "time_us": span.end_us,
                "trace_id": self.trace.id,
                "span_id": span.id,
                "run": RunMark(run.run_id, status, error or None),
                **kinship,
            },
        )


def _is_known(span: TracedSpan, agent: TracedAgent) -> bool:
    """Whether a span comes late, and a later prompt has brought its messages already."""
    return span.end_us < agent.time_us and all(map(agent.transcript.has, span.reply or span.prompt[-1:]))


def _input_key(run: TracedRun) -> str:
    return f"{run.run_id}-input"


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _waiting(transcript: Transcript) -> Json:
    """The state's `waiting`, unless somebody else has put something else there."""
    waiting = transcript.get("waiting")
    is_ours = type(waiting) is dict and type(waiting.get("questions")) is list
    return waiting if is_ours and type(waiting.get("run")) is str and waiting["run"] else None


def _open_questions(transcript: Transcript) -> list[dict[str, Json]]:
    return [
        each
        for each in (_waiting(transcript) or {}).get("questions", ())
        if type(each) is dict and all(type(each.get(name)) is str for name in ("id", "name", "key"))
    ]


def _approval(question: dict[str, Json]) -> Call:
    name, given = question["name"], question.get("input")
    return Call("approval", name, question["id"], given, stage="begun", key=question["key"])


def _said(reply: list[Message]) -> Json:
    """A model's text, or its whole message if that asks for tools."""
    calls = [call for message in reply for call in message.get("tool_calls", ())]
    if not calls:
        return bounded(text_of(reply)) or None
    whole = (
        reply[0] if len(reply) == 1 else {"role": "assistant", "content": text_of(reply), "tool_calls": calls}
    )
    return bounded(whole)


def _usage(span: TracedSpan) -> Usage:
    return Usage.reported(**span.usage, seconds=(span.end_us - span.start_us) / 1e6)


def _has_tokens(usage: dict[str, Json]) -> bool:
    return "input_tokens" in usage or "output_tokens" in usage


def _is_same_tool(outer: TracedSpan, inner: TracedSpan) -> bool:
    return outer.name == inner.name and (not outer.call_id or inner.call_id in ("", outer.call_id))


def _merged(inner: TracedSpan, outer: TracedSpan) -> TracedSpan:
    """One call as both spans describe it."""
    names = ("name", "call_id", "prompt", "reply", "system", "input", "output")
    lacking = {name: getattr(outer, name) for name in names if getattr(inner, name) in (None, "", [])}
    return replace(inner, usage=outer.usage | inner.usage, **lacking)
