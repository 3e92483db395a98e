"""One run of an agent, as an adapter tells it."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context, ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from statelog.adapter import Details, Encoded, WritableKind
from statelog.errors import Closed, Stopped
from statelog.integrations.recording.calls import CallMention, OpenCall
from statelog.integrations.recording.forms import logged_form
from statelog.integrations.recording.open_agent import OpenAgent
from statelog.integrations.recording.run_guard import RunGuard
from statelog.integrations.recording.run_writer import NO_ANSWER, RunStep, RunWriter
from statelog_schemas.record.cause import Cause, Usage
from statelog_schemas.record.marks import RunStatus
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

# How long the end of a call may wait for the next record, while calls beside it go on.
HELD_SECONDS_MAX = 1.0
# How long whoever stops a run waits for its last records.
STOPPED_SECONDS_MAX = 5.0

# The run in whose tool or step the program is. An agent that starts there is its child.
current_run: ContextVar["RecordedRun | None"] = ContextVar("statelog_current_run", default=None)

Failure = str | BaseException | None
AnswerT = TypeVar("AnswerT")


class RecordedRun:
    """Made by Recorder.begin(). Thread-safe.

    The end of a call is held for the next record, which as a rule adds its output to the state. That way the
    output is stored once. States are given in their logged form, and all other values as they are.
    """

    guard: RunGuard

    def __init__(self, writer: RunWriter, release: Callable[[], object], ends_agent: bool) -> None:
        self.writer, self._release, self._ends_agent = writer, release, ends_agent
        self.parent: RecordedRun | None = None
        # The agent of its family's first run, and the tags that its children inherit.
        self.root_id, self.tags = writer.target.id, dict[str, str]()
        # How its parent finds it again after waiting.
        self.as_child: OpenCall | None = None
        self.is_finished = self._has_written = False
        self._lock = threading.RLock()
        self._held: list[CallMention] = []
        self._open: list[OpenCall] = []
        self._waiting_children: list[OpenCall] = []
        self._status: RunStatus | None = None
        self._system: Json = None
        self._unlogged = ""
        self._timer: threading.Timer | None = None

    @contextmanager
    def harmless(self) -> Iterator[None]:
        """Around all that an adapter does in a framework's hook, except for what it asks of the guard."""
        try:
            yield
        except Exception as error:
            self.lacks(self.writer.target.faults.warn(error))

    def lacks(self, reason: str) -> None:
        """Have the next record say that something could not be logged."""
        self._unlogged = reason

    def note(
        self,
        kind: str,
        name: str = "",
        call_id: str = "",
        given: Any = None,
        output: Any = None,
        error: Failure = None,
        usage: Usage | None = None,
    ) -> None:
        """A call that is over when we hear of it, such as a user's input or a hand-over."""
        self.end(OpenCall(kind, name, call_id, _encoded(given), None), output, error, usage)

    def echo(self, kind: str, name: str = "", call_id: str = "", given: Any = None) -> None:
        """A call that led to the next record, and is counted elsewhere."""
        with self._lock:
            self._held.append(CallMention(OpenCall(kind, name, call_id, _encoded(given)), "echo"))

    def begin_model(self, name: str, system: Any = None) -> OpenCall:
        """The system prompt is logged with a run's first call, and whenever it changes."""
        call, system = OpenCall("llm_call", name, ""), logged_form(system)
        with self._lock:
            self.flush()
            if system and system != self._system:
                call.input, self._system = Encoded({"system": system}), system
            self._open.append(call)
        return call

    def plan_tool(self, name: str, call_id: str, arguments: Any) -> OpenCall:
        """A call to pass to the guard's admit(). It is logged once it begins, or if it is ended before."""
        call = OpenCall("tool_call", name, call_id, began=None)
        with self.harmless():
            call.input = _encoded(arguments)
        return call

    def begin_tool(self, call: OpenCall, proposal: str = "") -> None:
        """Logged at once. Call settle() before the tool runs."""
        with self._lock:
            self.flush()
            call.has_begun = True
            self._open.append(call)
            self._held.append(CallMention(call, "begun", is_proposed=bool(proposal)))
            self._submit(RunStep(intent="tool_started", proposal=proposal))
            call.began = time.perf_counter()

    def announce(self, kind: str, name: str, call_id: str, given: Any) -> OpenCall:
        """Have the next record say that a call has begun, such as a question to a person."""
        call = OpenCall(kind, name, call_id, _encoded(given), None, has_begun=True)
        with self._lock:
            self._open.append(call)
            self._held.append(CallMention(call, "begun"))
        return call

    def answer(
        self,
        call_id: str | None,
        answer: Any,
        name: str = "",
        question: Any = None,
        only_if_asked: bool = False,
    ) -> None:
        """The question was as a rule asked before the run waited. None is the id of the only one."""
        call = OpenCall("approval", name, call_id, _encoded(question))
        with self._lock:
            self._held.append(CallMention(call, "whole", _encoded(answer), only_if_unfinished=only_if_asked))

    def discard(self, call: OpenCall) -> None:
        """For a model call that turns out not to have been made."""
        with self._lock:
            if call in self._open:
                self._open.remove(call)
                self._system = None if call.input else self._system

    def open_calls(self, kind: str) -> list[OpenCall]:
        with self._lock:
            return [each for each in self._open if each.kind == kind]

    def end(
        self, call: OpenCall, output: Any = None, error: Failure = None, usage: Usage | None = None
    ) -> None:
        if call.kind == "tool_call" and output is error is None:
            output = Encoded(None)  # It has returned nothing, which is not the same as an unknown result.
        if call.began is not None:
            usage = replace(usage or Usage(), seconds=round(time.perf_counter() - call.began, 6))
        mention = CallMention(call, "ended" if call.has_begun else "whole", _encoded(output), error, usage)
        with self._lock:
            if call.has_ended:
                return
            if call in self._open:
                self._open.remove(call)
            elif call.has_begun or call.began is not None:
                return
            call.has_ended = True
            self._held.append(mention)
            if self._timer is None and any(each.began is not None for each in self._open):
                self._timer = threading.Timer(HELD_SECONDS_MAX, self.flush)
                self._timer.daemon = True
                self._timer.start()

    def write(
        self,
        state: Json = MISSING,
        intent: str = "",
        ext: Mapping[str, str] | None = None,
        status: RunStatus | None = None,
    ) -> None:
        """Log a state, with the calls that are held. With a status, finish() need not log another record."""
        self._submit(RunStep(state=state, intent=intent, ext=ext or {}, status=status))

    def obey(self, intent: str, cause: Cause) -> None:
        """Log that a directive is obeyed. It waits until that is in the journal."""
        # In a context of its own, the record is written even if the task that has waited is cancelled.
        Context().run(self._aside, Details(intent=intent, cause=cause))

    def go_back(self, state: Json, details: Details, why: Failure) -> None:
        """Log a rollback, which ends the calls under way. It waits until that is in the journal."""
        with self._lock:
            for call in list(self._open):
                self.end(call, error=why)
            self._waiting_children.clear()
        self._aside(details, state, "rollback")

    def look_back(self, question: Callable[[OpenAgent], AnswerT]) -> AnswerT:
        """Ask about the agent's past. It waits, and raises UnknownAgent if there is none."""
        answer: Future[AnswerT] = Future()

        def ask() -> None:
            try:
                answer.set_result(question(self.writer.target.resumed()))
            except Exception as error:
                answer.set_exception(error)

        with self._lock:
            if self.is_finished:
                raise Closed("The run has ended.")
            Context().run(self.afterwards, ask)
        return answer.result()

    def flush(self) -> None:
        with self._lock:
            if self._held or self._unlogged:
                self.write(intent="calls_ended")

    def finish(self, status: RunStatus, error: Failure = None, state: Json = MISSING) -> None:
        """Log how the run has ended, and let go of its agent. Only the first call counts.

        A run that its guard has halted is stopped, whatever the framework has made of that.
        """
        with self._lock:
            if self.is_finished:
                return
            if (halt := self.guard.halt) is not None:
                status, error = "stopped", halt
            with self.harmless():
                if status == "succeeded":
                    self.guard.warn_of_unmet_tools()
                self._log_end(status, error, state)
            self.leave()
        if status == "waiting" and self.parent and self.as_child:
            self.parent._waiting_children.append(self.as_child)

    def leave(self) -> None:
        """Let go of the agent without logging an end, as after an edit that is no run."""
        with self._lock:
            self.flush()
            self.is_finished = True
            self.afterwards(self._release)

    def fail(self, error: BaseException, state: Json = MISSING) -> None:
        """A run that was cancelled or interrupted, or whose stream was left, counts as stopped."""
        has_failed = isinstance(error, Exception) and not isinstance(error, Stopped)
        self.finish("failed" if has_failed else "stopped", error, state)

    def afterwards(self, job: Callable[[], object] | None) -> None:
        """Once all so far is written, do something that may wait, and that never raises."""
        if job is not None:
            self.writer.target.sequencer.do(job, is_slow=True)

    def settle(self) -> None:
        """Wait until all that has been written is in the journal, or after finish() is delivered."""
        self.writer.target.sequencer.settle(STOPPED_SECONDS_MAX if self._status == "stopped" else math.inf)

    async def asettle(self) -> None:
        await self.writer.target.sequencer.asettle()

    def _log_end(self, status: RunStatus, error: Failure, state: Json) -> None:
        cut_off = [each for each in self._open if status != "waiting" or not each.has_begun]
        for call in cut_off if status != "succeeded" else ():
            # With several under way, there is no telling which of them has failed.
            self.end(call, error=error if error and len(cut_off) == 1 else NO_ANSWER)
        step = RunStep(state=state, intent=f"run_{status}", status=status, error=error)
        if self._ends_agent and status != "waiting":
            step.kind = "end"
        if status != self._status or step.kind == "end" or self._held or self._unlogged:
            self._submit(step)

    def _aside(self, details: Details, state: Json = MISSING, kind: WritableKind = "mutate") -> None:
        """A record of the agent that is no step of the run, and so does not begin it."""
        with self._lock:
            if self.is_finished:
                return
            if self._has_written:
                self.flush()
            self.afterwards(partial(self.writer.write_aside, state, details, kind))
        self.settle()

    def _submit(self, step: RunStep) -> None:
        with self._lock:
            if self.is_finished:
                return
            self._has_written = True
            step.mentions, self._held = self._held, []
            step.unlogged, self._unlogged = self._unlogged, ""
            step.still_open, self._status = [*self._open, *self._waiting_children], step.status
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            target = self.writer.target
            # The garbage collector may stop a run, in a thread that is in the middle of another write.
            is_slow = target.may_wait or step.status == "stopped"
            target.sequencer.do(partial(self.writer.write, step), is_slow)


def _encoded(value: Any) -> Encoded | None:
    return value if value is None or isinstance(value, Encoded) else Encoded(logged_form(value))
