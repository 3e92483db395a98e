"""An agent that stays open while runs use it. Only its sequencer's jobs may call what is here."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

from statelog import adapter
from statelog.adapter import Details, Encoded, WritableKind
from statelog.agent import Agent
from statelog.errors import AgentBusy, AgentErased, Closed, NotDelivered
from statelog.integrations.recording.blobs import Omissions
from statelog.integrations.recording.faults import Faults
from statelog.integrations.recording.sequencer import Sequencer
from statelog.log import Log
from statelog_schemas.errors import BrokenChain, LimitExceeded, NotAllowed, Unavailable, UnreadableRecord
from statelog_schemas.limits import AGENT_ID_BYTES_MAX, MIB
from statelog_schemas.record.cause import Cause, listed
from statelog_schemas.record.marks import RUN
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

# Reasons why an agent's history cannot be continued just now, although the journal may well take records.
_CANNOT_RESUME = (AgentBusy, BrokenChain, NotAllowed, Unavailable, UnreadableRecord)


class OpenAgent:
    """`options` are keywords of adapter.open_agent(). The first write opens the agent."""

    def __init__(
        self, log: Log, agent_id: str, options: dict[str, Any], sequencer: Sequencer, faults: Faults
    ) -> None:
        self.log, self.id, self.options = log, agent_id, options
        self.sequencer, self.faults, self._own_id = sequencer, faults, agent_id
        self.agent: Agent | None = None
        # It stays after closing, for a child that begins only then.
        self.last_agent: Agent | None = None
        # How many runs use it. Its Recorder counts them.
        self.users = 0
        self._omissions = Omissions()

    @property
    def may_wait(self) -> bool:
        return (agent := self.agent) is None or adapter.writes_may_wait(agent)

    def start(self, state: Json, details: Details) -> bool:
        """Open the agent. True if it is new, and so this has become its first record."""
        if self.agent is not None:
            return False
        state = {} if state is MISSING else state
        try:
            self._fitting(self._open, state, details)
        except _CANNOT_RESUME as error:
            if self.options.get("exclusive"):
                raise
            # Under another id, at least the run and its calls are on record.
            reason = f"This run belongs to agent {self.id!r}. {self.faults.warn(error)}"
            self.id = f"{self.id[: AGENT_ID_BYTES_MAX // 5]}~{os.urandom(6).hex()}"
            self.options = self.options | {"resume": "never"}
            self._fitting(self._open, state, replace(details, unlogged=reason))
            return True
        version, ext = next(self.recent_extensions(), (-1, {}))
        return (
            version == 0
            and ext.get(RUN) == (details.run and details.run.id)
            and details.ext.items() <= ext.items()
            and bool(details.run or details.ext)
        )

    def write(self, state: Json, details: Details, kind: WritableKind = "mutate") -> None:
        if self.start(state, details):
            if kind != "end":
                return
            state, details = MISSING, Details()
        try:
            self._fitting(partial(self._write, kind), state, details)
        except Closed:  # Someone else who had it open through this Log has closed it.
            self.agent = None
            self._open(MISSING, Details())
            self._fitting(partial(self._write, kind), state, details)

    def recent_extensions(self) -> Iterator[tuple[int, dict[str, str]]]:
        return adapter.recent_extensions(self.agent) if self.agent else iter(())

    def resumed(self) -> Self:
        """Open the agent without writing to it. Raises UnknownAgent if it is new."""
        if self.id != self._own_id:
            raise Unavailable(f"Agent {self._own_id!r} could not be resumed by this run.")
        if self.agent is None:
            self._open(MISSING, Details())
        return self

    def extensions_from(self, version: int) -> Iterator[tuple[int, dict[str, str]]]:
        assert self.agent is not None
        return adapter.extensions_from(self.agent, version)

    def keeps_whole(self, value: Encoded | None) -> bool:
        """Whether a part of a call is logged without leaving anything out."""
        return not (value and self._omissions) or self._omissions.without(value.value) == value.value

    def close(self, waits_for_delivery: bool) -> None:
        agent, self.agent = self.agent, None
        if agent is not None:
            agent.close(None if waits_for_delivery else 0)

    def _open(self, state: Json, details: Details) -> None:
        try:
            self.agent = adapter.open_agent(self.log, self.id, _given(state), details, **self.options)
        except NotDelivered as error:
            self._bear(error)
            self.agent = adapter.open_agent(self.log, self.id)
        self.options, self.last_agent = self.options | {"resume": "auto"}, self.agent

    def _write(self, kind: WritableKind, state: Json, details: Details) -> None:
        assert self.agent is not None
        try:
            adapter.write(self.agent, _given(state), details, kind)
        except NotDelivered as error:
            self._bear(error)

    def _bear(self, error: NotDelivered) -> None:
        """Without a lease, the record is in the journal and will be sent again."""
        if self.options.get("exclusive") and not isinstance(error, AgentErased):
            raise error
        self.faults.warn(error)

    def _fitting(self, write: Callable[[Json, Details], None], state: Json, details: Details) -> None:
        try:
            return write(*self._fitted(state, details))
        except LimitExceeded:
            logged = adapter.encoded_state(self.agent) if self.agent else MISSING
            count = 0 if state is MISSING else self._omissions.make_room(state, logged)
        try:
            return write(*self._fitted(state, _with_omissions(details, count)))
        except LimitExceeded:  # The calls may be too large for a record.
            given = [part.value for each in listed(details.cause) for part in _parts(each).values()]
            count += self._omissions.leave_out(given, MIB)
        return write(*self._fitted(state, _with_omissions(details, count)))

    def _fitted(self, state: Json, details: Details) -> tuple[Json, Details]:
        if not (omissions := self._omissions):
            return state, details
        calls = []
        for each in listed(details.cause):
            parts: Any = {name: Encoded(omissions.without(part.value)) for name, part in _parts(each).items()}
            calls.append(replace(each, **parts))
        return state if state is MISSING else omissions.fitted(state), replace(details, cause=calls)


def _given(state: Json) -> Any:
    return state if state is MISSING else Encoded(state)


def _parts(call: Cause) -> dict[str, Encoded]:
    return {name: part for name in ("input", "output") if isinstance(part := getattr(call, name), Encoded)}


def _with_omissions(details: Details, count: int) -> Details:
    if not count:
        return details
    what = "A value is" if count == 1 else f"{count:,} values are"
    reason = f"{what} too large for the log, which has a digest and a size instead."
    return replace(details, unlogged=f"{details.unlogged} {reason}".strip())
