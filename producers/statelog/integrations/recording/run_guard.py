"""Makes a run obey directives, and has its guarded tools judged.

A run obeys the directives on its own agent, and those on every run that it works for. Whatever ends a run
becomes its `halt`, and stays. So a framework may catch the exception, retry, or fall back on another model:
the next guard raises it again, and so does the adapter at the run's end.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from statelog import adapter
from statelog.adapter import Encoded, Guard
from statelog.errors import Denied, Paused, Stopped
from statelog.integrations.recording.calls import OpenCall
from statelog.integrations.recording.forms import logged_form
from statelog.integrations.recording.guarded import GuardedTools, as_json_arguments
from statelog.integrations.recording.run_writer import RunWriter
from statelog_schemas.errors import StatelogError
from statelog_schemas.messages.rulings import DirectiveJson

# How often one who waits for one agent's release looks at the other agents, and at whether its run has ended.
LOOK_AROUND_SECONDS = 0.25
# What a model is told in an outage. The log has the reason, with its addresses and its advice to an operator.
_UNCHECKED = "The call was refused, because it could not be checked against the rules just now."


class RollbackDue(Stopped):
    """Unwinds a run whose adapter then carries out the release in `directive`. To sub-agents it is a stop."""


class GuardedRun(Protocol):
    """What a guard uses of its RecordedRun."""

    writer: RunWriter
    is_finished: bool

    def harmless(self) -> AbstractContextManager[None]: ...
    def begin_tool(self, call: OpenCall, proposal: str = "") -> None: ...
    def end(self, call: OpenCall, *, error: BaseException) -> None: ...
    def settle(self) -> None: ...
    async def asettle(self) -> None: ...


class RunGuard:
    """Thread-safe. Nothing here may be called inside RecordedRun.harmless(), which would swallow a stop."""

    def __init__(
        self, run: GuardedRun, own: Guard, parent: "RunGuard | None", guarded: Iterable[GuardedTools]
    ) -> None:
        self._run, self.own, self._parent = run, own, parent
        # The guards of the runs that this one works for, the outermost first, and then itself.
        self._line: tuple[RunGuard, ...] = (*(parent._line if parent else ()), self)
        self._guarded = [each for each in guarded if each]
        # Set by an adapter that can go back. It says why a rollback is impossible, or "". It may wait.
        self.obstacle_to: Callable[[DirectiveJson], str] = lambda _: "This run cannot go back."
        # Set by an adapter whose caller has left, while the framework still waits for its threads.
        self.is_abandoned = False
        self._halt: Exception | None = None
        self._lock = threading.Lock()

    @property
    def halt(self) -> Exception | None:
        """What the run must end with: as a rule Stopped."""
        for each in self._line:
            if each._halt is not None:
                return each._halt
        return None

    @property
    def due_rollback(self) -> RollbackDue | None:
        """The halt, if it is a rollback of this run's own agent."""
        return self._halt if isinstance(self._halt, RollbackDue) and self._halt is self.halt else None

    @property
    def is_clear(self) -> bool:
        """Whether check() has nothing to do."""
        return all(each._halt is None and each.own.is_clear for each in self._line)

    def renewed(self) -> "RunGuard":
        """For going on after a rollback. What was begun before it keeps this guard, which stays halted."""
        fresh = RunGuard(self._run, self.own, self._parent, self._guarded)
        fresh.obstacle_to = self.obstacle_to
        return fresh

    def check(self) -> None:
        """Wait while the run is paused, and raise its halt if it has one."""
        while not self.is_clear:
            holders: list[RunGuard] = []
            for each in self._binding():
                with each._heeding(holders):
                    while release := each.own.wait(0):
                        each._meet(release)
            if holder := self._holder_among(holders):
                with holder._heeding([]):
                    holder.own.wait(LOOK_AROUND_SECONDS)
            else:
                return

    async def acheck(self) -> None:
        """check(), without holding up the event loop or a thread."""
        while not self.is_clear:
            holders: list[RunGuard] = []
            for each in self._binding():
                with each._heeding(holders):
                    while release := await each.own.await_release(0):
                        await asyncio.to_thread(each._meet, release)
            if holder := self._holder_among(holders):
                with holder._heeding([]):
                    await holder.own.await_release(LOOK_AROUND_SECONDS if self._parent else None)
            else:
                return

    def raise_halt(self) -> None:
        if (halt := self.halt) is not None:
            raise halt

    def admit(self, call: OpenCall, arguments: Callable[[], Any] | None = None) -> None:
        """Before a tool runs: wait while paused, log the call's start, and have it judged if it is guarded.

        `arguments` gives what a guarded tool will really get. If this raises Denied or the run's halt, the
        tool must not run, and the call has been logged with that error.
        """
        with self._ending_if_refused(call):
            self.check()
            proposal = self._begin(call, arguments)
            self._run.settle()
            if proposal:
                self.own.judge(proposal, self._logged_under(proposal))
                self.check()

    async def aadmit(self, call: OpenCall, arguments: Callable[[], Any] | None = None) -> None:
        with self._ending_if_refused(call):
            await self.acheck()
            proposal = self._begin(call, arguments)
            await self._run.asettle()
            if proposal:
                await self.own.ajudge(proposal, self._logged_under(proposal))
                await self.acheck()

    def is_guarded(self, tool_name: str) -> bool:
        return any(tool_name in each for each in self._all_guarded())

    @property
    def guards_any(self) -> bool:
        return any(self._all_guarded())

    def also_guard(self, tools: GuardedTools) -> None:
        if tools and tools not in self._guarded:
            self._guarded.append(tools)

    def meet_tools(self, names: Callable[[], Iterable[str]]) -> None:
        """Say which tools the run has, so that a name in `guarded=` that none has can be warned of."""
        for each in self._all_guarded():
            if each.unmet:
                each.meet(names())

    def warn_of_unmet_tools(self) -> None:
        for each in self._guarded if self._parent is None else ():
            each.warn_of_unmet()

    def _all_guarded(self) -> Iterator[GuardedTools]:
        return (tools for each in self._line for tools in each._guarded)

    def _binding(self) -> list["RunGuard"]:
        """A sub-agent that has outlived its parent's run answers only to its own directives."""
        return [each for each in self._line if each is self or not each._run.is_finished]

    def _holder_among(self, holders: list["RunGuard"]) -> "RunGuard | None":
        self.raise_halt()
        # Nobody can cancel a thread, so it has to give up by itself.
        if holders and (self._run.is_finished or any(each.is_abandoned for each in self._line)):
            raise Stopped("The run ended while it was paused.", agent_id=self._run.writer.target.id)
        return holders[0] if holders else None

    @contextmanager
    def _heeding(self, holders: list["RunGuard"]) -> Iterator[None]:
        """Around a wait for this run's own agent."""
        try:
            yield
        except Paused:
            holders.append(self)
        except RollbackDue:
            pass  # It is the halt of the run that is to go back, and of none above that.
        except StatelogError as error:
            # A parent that went on would take the stop for a tool's error, and start another sub-agent.
            for each in self._binding():
                each._halt = each._halt or error

    def _meet(self, release: DirectiveJson) -> None:
        """A rollback that cannot be done must leave the run where it is, so that is found out first."""
        with self._lock:
            self.raise_halt()
            if self._run.is_finished:
                raise Stopped("The run has ended, and its agent is to be rolled back.", directive=release)
            if self.own.has_answered(release):
                return None
            if obstacle := self.obstacle_to(release):
                return self.own.refuse(release, obstacle)
            agent_id = self._run.writer.target.id
            message = f"Agent {agent_id!r} was rolled back to version {release['rollback_to']}."
            self._halt = RollbackDue(message, agent_id=agent_id, directive=release)
            raise self._halt

    def _begin(self, call: OpenCall, arguments: Callable[[], Any] | None) -> str:
        """Returns the id of the proposal, if the tool is guarded."""
        if not self.is_guarded(call.name):
            with self._run.harmless():
                self._run.begin_tool(call)
            return ""
        proposal = adapter.new_proposal()
        try:
            self.meet_tools(lambda: [call.name])
            if arguments is not None:
                call.input = Encoded(logged_form(as_json_arguments(arguments())))
            self._run.begin_tool(call, proposal)
        except Exception as error:
            raise _unlogged(self._run.writer.target.faults.warn(error)) from error
        return proposal

    def _logged_under(self, proposal: str) -> str:
        """The id of the agent whose record has the proposal. Raises Denied if none has."""
        writer = self._run.writer
        if trouble := writer.proposals.pop(proposal, "Its run has ended."):
            raise _unlogged(trouble)
        return writer.target.id

    @contextmanager
    def _ending_if_refused(self, call: OpenCall) -> Iterator[None]:
        try:
            yield
        except StatelogError as refusal:
            with self._run.harmless():
                self._run.end(call, error=refusal)
            if isinstance(refusal, Denied) and not refusal.rules:
                raise Denied(_UNCHECKED, rules=[]) from refusal
            raise


def _unlogged(reason: str) -> Denied:
    return Denied(f"The call was refused, because it could not be logged. {reason}", rules=[])
