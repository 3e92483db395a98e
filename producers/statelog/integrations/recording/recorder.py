"""Starts runs: it finds each one's agent, its parent and its tags."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from statelog import adapter
from statelog.adapter import Guard, HeldLease
from statelog.integrations.recording import calls
from statelog.integrations.recording.calls import OpenCall
from statelog.integrations.recording.faults import Faults
from statelog.integrations.recording.guarded import Guarded, GuardedTools
from statelog.integrations.recording.open_agent import OpenAgent
from statelog.integrations.recording.run import RecordedRun, current_run
from statelog.integrations.recording.run_guard import RunGuard
from statelog.integrations.recording.run_writer import RunWriter
from statelog.integrations.recording.sequencer import Sequencer
from statelog.log import Log
from statelog.options import Exclusive, secret_marks
from statelog_schemas.errors import InvalidInput, SetupError
from statelog_schemas.limits import AGENT_ID_BYTES_MAX

# Fixed, or a function of what the framework knows at the start of a run.
Tags = Mapping[str, str] | Callable[[Any], Mapping[str, str]]


def require(module: str, extra: str) -> None:
    try:
        found = find_spec(module)
    except ModuleNotFoundError:
        found = None
    if found is None:
        raise SetupError(f'This adapter needs the {extra} extra: pip install ".[{extra}]"')


class Recorder:
    """One for each adapter that a program sets up. Without a `type`, an agent's name is its type.

    `cannot_roll_back` says why not, unless the adapter can carry out a rollback.
    """

    def __init__(
        self,
        log: Log,
        type: str = "",
        tags: Tags | None = None,
        secrets: Collection[str] = (),
        guarded: Guarded = (),
        cannot_roll_back: str = "",
    ) -> None:
        if not isinstance(log, Log):
            raise InvalidInput(f"An adapter needs a statelog.Log, not {log.__class__.__name__}.")
        self.log, self.faults = log, Faults()
        self._type, self._tags, self._secrets = type, tags or {}, secret_marks(secrets)
        self.guarded, self._cannot_roll_back = GuardedTools(guarded), cannot_roll_back
        self._lock = threading.Lock()
        self._agents: dict[str, OpenAgent] = {}
        adapter.before_flush(log, self)

    def settle(self, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        for each in list(self._agents.values()):
            each.sequencer.settle(max(0, deadline - time.monotonic()))

    def running(self) -> RecordedRun | None:
        """The run in whose tool or step the caller is, whichever framework it is of."""
        run = current_run.get()
        return run if run and not run.is_finished and run.writer.target.log is self.log else None

    def begin(
        self,
        agent_id: str,
        context: Any = None,
        *,
        name: str = "",
        parent: RecordedRun | None = None,
        resumes: bool = False,
        is_new: bool = False,
        ends_agent: bool = False,
        is_run: bool = True,
        exclusive: Exclusive | HeldLease = False,
    ) -> RecordedRun:
        """Nothing is logged until the run writes. It must be finished.

        `context` is for a function that gives tags. `resumes` goes on with a run that waits. `is_new` spares
        asking the server about an id that was just made up. An edit from outside is not `is_run`.
        """
        tags, fault = dict(parent.tags if parent else {}), None
        try:
            if not (callable(self._tags) and parent):
                given = self._tags(context) if callable(self._tags) else self._tags
                tags |= {str(key): str(value) for key, value in given.items() if value is not None}
        except Exception as error:
            fault = f"The function for tags failed. {self.faults.warn(error)}"
        agent_id = _fitted_id(agent_id)
        options: dict[str, Any] = {
            "type": self._type or name,
            "tags": tags,
            "secrets": {*self._secrets, *(parent.writer.target.options["secrets"] if parent else ())},
            "exclusive": exclusive,
            "resume": "never" if is_new else "auto",
        }
        with self._lock:
            target = self._agents.get(agent_id)
            if target is None or (exclusive and target.options["exclusive"] is not exclusive):
                # A child's first record comes after the parent's that it points to.
                sequencer = parent.writer.target.sequencer if parent else Sequencer()
                target = self._agents[agent_id] = OpenAgent(
                    self.log, agent_id, options, sequencer, self.faults
                )
            target.users += 1
        writer = RunWriter(target, parent.writer.target if parent else None, resumes, is_run)
        release = partial(self._release, agent_id, writer, waits_for_delivery=not (parent or is_new))
        run = RecordedRun(writer, release, ends_agent)
        run.parent, run.tags, run.root_id = parent, tags, parent.root_id if parent else agent_id
        own = self._guard_of(run, options["type"])
        run.guard = RunGuard(run, own, parent.guard if parent else None, [self.guarded])
        if fault:
            run.lacks(fault)
        return run

    def begin_child(self, parent: RecordedRun, name: str, task: str, resumes: bool = False) -> RecordedRun:
        """A sub-agent that the framework has no id for. One that has waited is known by its name and task."""
        digest = hashlib.sha256(f"{name}\n{task}".encode(errors="replace")).hexdigest()[:16]
        earlier = None
        if resumes:
            parent.settle()  # By then it has read what it had not finished.
            earlier = calls.take(parent.writer.unfinished, calls.CHILD, digest)
        agent_id = earlier.key if earlier else f"{parent.root_id}/{name}:{os.urandom(6).hex()}"
        run = self.begin(
            agent_id, name=name, parent=parent, resumes=resumes, is_new=not earlier, ends_agent=True
        )
        run.as_child = OpenCall(calls.CHILD, name, digest, key=agent_id)
        return run

    def _guard_of(self, run: RecordedRun, agent_type: str) -> Guard:
        guard_for = partial(
            adapter.guard_for,
            self.log,
            run.writer.target.id,
            note=run.obey,
            resume=lambda: run.look_back(lambda agent: None),
            type=agent_type,
            family=run.root_id,
            cannot_roll_back=self._cannot_roll_back,
        )
        try:
            return guard_for(tags=run.tags)
        except InvalidInput:  # The run cannot be logged with these tags either, and warns of that.
            return guard_for()

    def _release(self, agent_id: str, writer: RunWriter, waits_for_delivery: bool) -> None:
        writer.leave()
        with self._lock:
            (target := writer.target).users -= 1
            if target.users:
                return
        try:
            target.close(waits_for_delivery)
        except Exception as error:
            self.faults.warn(error)
        with self._lock:
            if not target.users and self._agents.get(agent_id) is target:
                del self._agents[agent_id]


def _fitted_id(agent_id: str) -> str:
    """Namespaces of deeply nested agents can outgrow an id."""
    raw = agent_id.encode(errors="backslashreplace")
    if len(raw) > AGENT_ID_BYTES_MAX:
        raw = raw[: AGENT_ID_BYTES_MAX - 40] + b"~" + hashlib.sha256(raw).hexdigest()[:32].encode()
    return raw.decode(errors="ignore")
