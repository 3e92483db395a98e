"""An agent's state, and every way to change it."""

import dataclasses
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, Self

from statelog._cancellation import in_thread
from statelog._control.agent_guard import AgentGuard
from statelog._control.listener import Listener
from statelog._state import shadow, typed
from statelog._write import crash, undoing
from statelog._write.blocks import Mutation, Transaction
from statelog._write.causal import Causal, inherited
from statelog._write.migrating import migrated
from statelog._write.registry import Registry
from statelog._write.runs import Run
from statelog._write.writer import Writer
from statelog.cause import Causes
from statelog_schemas.errors import InvalidInput, UnknownVersion
from statelog_schemas.record import Kind, Record, Ref, chain
from statelog_schemas.state import values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import apply_ops, invert


class Agent(Causal):
    """Made by Log.agent(). Safe to share between threads and tasks.

    A call that logs returns the agent's version after it. By then the record is in the journal. A call
    that raises has changed nothing, unless the error is NotDelivered.
    """

    def __init__(
        self,
        writer: Writer,
        registry: Registry["Agent"],
        open_agent: Callable[..., "Agent"],
        listener: Listener,
    ) -> None:
        """`open_agent` is Log.agent(), for spawn()."""
        self._writer, self._registry, self._open_agent = writer, registry, open_agent
        self._shadow = shadow.Shadow(None)
        self._listener = listener
        self._guard: AgentGuard | None = None

    @property
    def id(self) -> str:
        return self._writer.agent_id

    @property
    def type(self) -> str:
        return self._writer.agent_type

    @property
    def tags(self) -> dict[str, str]:
        return dict(self._writer.tags)

    @property
    def version(self) -> int:
        """The number of the latest record."""
        return self._writer.head.version

    @property
    def state(self) -> Any:
        """A read-only view that later changes leave as it is. With a `state_type`, a copy of that type."""
        return self._writer.shown(self._writer.live)

    @property
    def parent(self) -> Ref | None:
        """The agent and version that this one comes from."""
        return self._writer.parent

    def __repr__(self) -> str:
        return f"<Agent {self.id!r} at version {self.version}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        """End the agent. After an exception, close it, and log a crash unless a directive was the cause."""
        if error is None:
            self.end()
            return
        if isinstance(error, Exception):
            crash.record([self._writer], error)
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        await in_thread(partial(self.__exit__, _type, error, _traceback), must_finish=True)

    def mutate(self, intent: str = "", *, cause: Causes = None) -> Mutation:
        """Change the state in a `with` or `async with` block, which is logged as one record or not at all."""
        return Mutation(self._writer, intent, cause)

    def record(self, state: Any, intent: str = "", *, cause: Causes = None) -> int:
        """Log what differs from the current state. It is copied, so the caller may go on changing it."""
        with self._writer.writing() as writer:
            return writer.commit(self._encoded(state), "mutate", intent, cause)

    def transaction(self, intent: str = "transaction_failed") -> Transaction:
        """A block whose changes are taken back, as one logged rollback, if it raises."""
        return Transaction(self._writer, intent)

    def run(self, intent: str = "run_started", *, id: str = "", cause: Causes = None) -> Run:
        """A block for one turn of work. Its start is logged, and then how it ended, with any error.

        Between runs the agent counts as idle, not as stalled. The `id` of a waiting run goes on with it.
        """
        return Run(self._writer, id, intent, cause)

    def guard(self, cause: Causes = None, *, wait: bool = False, timeout: float | None = None) -> bool:
        """Obey the directives on this agent. Call it before each step. docs/adopt/guard.md has examples.

        It waits while the agent is paused, and raises Paused if that lasts longer than `timeout` seconds. It
        raises Stopped after a stop. It returns True if a release has rolled the state back.

        A `cause` is a call that is about to be made, and is logged. With `wait`, the rules judge it first.
        Denied means that it must not be made, as also after a rollback.
        """
        if (guard := self._guard) and guard.guard.is_clear and cause is None and not wait:
            return False
        return self._own_guard().run(cause, wait, timeout)

    async def aguard(self, cause: Causes = None, *, wait: bool = False, timeout: float | None = None) -> bool:
        """guard(), without holding up the event loop."""
        return await self._own_guard().arun(cause, wait, timeout)

    def checkpoint(self, name: str = "", *, cause: Causes = None) -> int:
        """Log the whole state under a name, for rollback() and fork(). The latest of a name wins."""
        with self._writer.writing() as writer:
            return writer.commit(writer.live, "checkpoint", name, cause)

    def undo(self, version: int | None = None, *, intent: str = "", cause: Causes = None) -> int:
        """Take back the latest change not yet undone, or else only the change of `version`.

        Raises NothingToUndo, or Conflict with the `path` and `version` of a later change in the way.
        """
        with self._writer.writing() as writer:
            past = writer.delivery.past
            if version is None:
                return self._invert(undoing.undo_target(past, self.id, self.version), "undo", intent, cause)
            state = undoing.without(past, self.id, self._known(version), self.version)
            target, ext = [Ref(self.id, version)], {undoing.SELECTIVE: "true"}
            return writer.commit(writer.with_secrets(state), "undo", intent, cause, parents=target, ext=ext)

    def redo(self, *, intent: str = "", cause: Causes = None) -> int:
        """Take back the latest undo. Raises NothingToUndo if there is none, or a change has followed it."""
        with self._writer.writing() as writer:
            target = undoing.redo_target(writer.delivery.past, self.id, self.version)
            return self._invert(target, "redo", intent, cause)

    def rollback(
        self,
        version: int | None = None,
        *,
        at: datetime | str | None = None,
        checkpoint: str | None = None,
        intent: str = "",
        cause: Causes = None,
    ) -> int:
        """Return to the state of a version, a time or a checkpoint, as a new record."""
        if version is None and at is None and checkpoint is None:
            raise InvalidInput("Say where to roll back to: a version, a time (at) or a checkpoint.")
        with self._writer.writing() as writer:
            target = self._head_at(version, at, checkpoint)
            live = self._live_at(target)
            return writer.commit(live, "rollback", intent, cause, parents=[Ref(self.id, target.version)])

    def fork(
        self,
        agent_id: str,
        version: int | None = None,
        *,
        at: datetime | str | None = None,
        checkpoint: str | None = None,
        intent: str = "",
        cause: Causes = None,
    ) -> "Agent":
        """Start a new agent from this one's state, now or earlier, with the same options and tags."""
        writer = self._writer
        with writer.lock:
            origin = self._head_at(version, at, checkpoint)
            live = self._live_at(origin)
        options = dataclasses.replace(
            writer.options, type=self.type, tags=self.tags, schema_version=writer.head.base.schema_version
        )
        first: dict[str, Any] = {"kind": "fork", "intent": intent, "cause": cause}
        first["resources"] = origin.base.resources
        first |= inherited(writer.stamp(origin), agent_id)
        child = self._registry.open(agent_id, options, live, "new", None, False, **first)
        with writer.lock:
            writer.children.append(agent_id)
        return child

    def spawn(self, agent_id: str, **options: Any) -> "Agent":
        """Start a child that has seen all that this agent has. It takes the keywords of Log.agent().

        It inherits the type, the tags and the secrets, unless they are given.
        """
        writer = self._writer
        defaults: dict[str, Any] = {"type": self.type, "tags": self.tags, "secrets": writer.options.secrets}
        child = self._open_agent(agent_id, **defaults | options, parent=self)
        with writer.lock:
            writer.children.append(agent_id)
        return child

    def end(self, intent: str = "", *, cause: Causes = None) -> int:
        """Log that the agent has finished, and close() it. Log.agent() can reopen it.

        It does not wait for delivery if the agent was opened with resume="never".
        """
        if self._writer.closed:
            return self.version
        with self._writer.writing() as writer:
            writer.commit(writer.live, "end", intent, cause)
            writer.close("has ended. Log.agent() reopens it")
        if writer.may_be_reopened and writer.lease is None:
            writer.delivery.hand_over(self.id, None)
        return self.version

    async def aend(self, intent: str = "", *, cause: Causes = None) -> int:
        return await in_thread(partial(self.end, intent, cause=cause))

    def close(self, timeout: float | None = None) -> bool:
        """Stop being the agent's writer without ending it, so that another process or machine may resume it.

        It waits until the agent's records are delivered, by default for the Log's `close_timeout_seconds`,
        and not at all while the server is known to be down. False means that some still wait in the journal.
        """
        self._writer.heal()
        self._writer.close("was closed. Log.agent() reopens it")
        return self._writer.lease is not None or self._writer.delivery.hand_over(self.id, timeout)

    async def aclose(self, timeout: float | None = None) -> bool:
        return await in_thread(partial(self.close, timeout), must_finish=True)

    def renew_lease(self) -> None:
        """Have the server confirm that this is still the one writer, as before an act that cannot be undone.

        Raises LeaseLost if it is not, and Unavailable if the server cannot say.
        """
        if self._writer.lease is None:
            raise InvalidInput(f"Agent {self.id!r} has no lease. Open it with exclusive=True.")
        self._writer.lease.confirm()

    def _own_guard(self) -> AgentGuard:
        if self._guard is None:
            with self._listener.lock:
                self._guard = self._guard or AgentGuard(self._listener, self._writer, self._live_at_version)
        return self._guard

    def _encoded(self, state: Any) -> Json:
        writer = self._writer
        if writer.head.state_bytes < shadow.BYTES_MIN or type(state) not in (dict, list):
            live = values.encode(state, writer.live)
        else:
            known = self._shadow if self._shadow.logged is writer.live else shadow.Shadow(writer.live)
            self._shadow = known.encoded(state)
            live = self._shadow.logged
        kind = writer.options.state_type
        if kind is not None and type(state) is not kind:
            typed.restore(kind, values.decode(live))
        return live

    def _invert(self, target: Record, kind: Kind, intent: str, cause: Causes) -> int:
        writer = self._writer
        live = writer.with_secrets(apply_ops(writer.head.state, invert(target.ops)))
        return writer.commit(live, kind, intent, cause, parents=[Ref(self.id, target.version)])

    def _known(self, version: int) -> int:
        if type(version) is not int:
            raise InvalidInput(f"A version is a whole number, not {version!r}. A name goes in checkpoint=.")
        if not 0 <= version <= self.version:
            raise UnknownVersion(
                f"Agent {self.id!r} has no version {version}: its latest is {self.version}.", agent_id=self.id
            )
        return version

    def _head_at(self, version: int | None, at: datetime | str | None, checkpoint: str | None) -> chain.Head:
        head, past = self._writer.head, self._writer.delivery.past
        if sum(point is not None for point in (version, at, checkpoint)) > 1:
            raise InvalidInput("Give only one of a version, a time (at) and a checkpoint.")
        if at is not None:
            return past.at_time(self.id, at, head)
        if checkpoint is not None:
            return past.at_checkpoint(self.id, checkpoint)
        if version is None or self._known(version) == head.version:
            return head
        return past.at_version(self.id, version)

    def _live_at_version(self, version: int) -> Json:
        return self._live_at(self._head_at(version, None, None))

    def _live_at(self, target: chain.Head) -> Json:
        """An earlier state in today's schema, with the secrets that it can still be given."""
        writer = self._writer
        state = migrated(writer, target.state, target.base.schema_version, writer.head.base.schema_version)
        return writer.with_secrets(state)
