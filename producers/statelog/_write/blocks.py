"""The context managers behind Agent.mutate() and Agent.transaction()."""

from contextlib import suppress
from functools import partial
from typing import Any

from statelog._cancellation import in_thread
from statelog._state.drafts import draft_of
from statelog._write import scopes
from statelog._write.turns import ASYNC_POLL_SECONDS, THREAD_WAIT_SECONDS
from statelog._write.writer import Writer
from statelog.cause import Cause, Causes
from statelog.errors import NotDelivered
from statelog_schemas.errors import Conflict
from statelog_schemas.merge import carried, three_way
from statelog_schemas.record import Ref
from statelog_schemas.state import values
from statelog_schemas.state.diff import Edits
from statelog_schemas.state.jsontext import Json


class Mutation:
    """One atomic change. Afterwards, `version` is the agent's version that holds it."""

    __slots__ = (
        "_base", "_begun_in", "_cause", "_draft", "_edits", "_has_turn", "_intent", "_queue", "_turn",
        "_writer", "version",
    )  # fmt: skip

    def __init__(self, writer: Writer, intent: str, cause: Causes) -> None:
        self._writer, self._intent, self._cause = writer, intent, cause
        self._turn, self._begun_in = writer.turn, writer.enclosing()
        self.version: int | None = None

    def __enter__(self) -> Any:
        self._has_turn = self._turn.take()
        return self._begin()

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._commit()
        finally:
            self._release()
        if error_type is None:
            self._writer.acknowledge()

    async def __aenter__(self) -> Any:
        import asyncio

        self._queue = None
        # A block inside another, or in a task that the other awaits, would wait for itself.
        if not any(
            isinstance(block, Mutation) and block._holds(self._writer) for block in scopes.inside.get()
        ):
            queue = self._turn.queue()
            try:
                async with asyncio.timeout(THREAD_WAIT_SECONDS):
                    await queue.acquire()
                self._queue = queue
            except TimeoutError:
                pass
        try:
            self._has_turn = await self._turn.take_async()
            draft = self._begin()
        except BaseException:
            self._leave_queue()
            raise
        scopes.enter(self)
        return draft

    async def __aexit__(self, error_type: object, *_: object) -> None:
        delivery = self._writer.delivery
        try:
            if error_type is None and self._writer.commit_may_wait:
                await in_thread(self._commit)
            elif error_type is None:
                self._commit()
        finally:
            scopes.leave(self)
            self._release()
            self._leave_queue()
        if error_type is None and delivery.options.durability == "delivered":
            await in_thread(self._writer.acknowledge)

    def _holds(self, writer: Writer) -> bool:
        return self._writer is writer and self._queue is not None

    def _begin(self) -> Any:
        writer = self._writer
        try:
            writer.ready()
            self._base = base = writer.live
            self._edits: Edits = {}
            if writer.options.state_type is None:
                self._draft = draft_of(writer.view(base), base, self._edits)
            else:
                self._draft = writer.shown(base)
        except BaseException:
            self._release()
            raise
        return self._draft

    def _commit(self) -> None:
        writer = self._writer
        live = values.encode(self._draft, self._base)
        with writer.lock:
            writer.ready(self._begun_in)
            if writer.live is not self._base:
                live = self._rebased(live)
            self.version = writer.commit(live, "mutate", self._intent, self._cause, edits=self._edits)
            if self._edits:
                writer.view(live, self._edits)
                self._edits.clear()

    def _rebased(self, live: Json) -> Json:
        try:
            return three_way.merge(self._base, live, self._writer.live)
        except Conflict as overlap:
            raise Conflict(
                f"While this block was open, another call changed {overlap.path or 'the whole state'} of "
                f"agent {self._writer.agent_id!r}, so the block was not logged. Run it again. "
                "In a coroutine, `async with agent.mutate()` waits for its turn.",
                path=overlap.path,
            ) from None

    def _release(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._turn.release()

    def _leave_queue(self) -> None:
        if self._queue is not None:
            self._queue.release()
            self._queue = None


class Transaction:
    """Takes back the changes made inside it if it fails. Those of other threads and tasks stay.

    A change that was begun inside it, and is not logged by the time it fails, is refused.
    """

    def __init__(self, writer: Writer, intent: str) -> None:
        self._writer, self._intent = writer, intent

    def __enter__(self) -> None:
        writer, self._scope = self._writer, scopes.TransactionScope()
        with writer.lock:
            writer.ready()
            self._start, self._version = writer.live, writer.head.version
            writer.transactions.add(self._scope)
        scopes.enter(self._scope)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None and self._fail(error):
                self._await_delivery(error)
        finally:
            self._leave()

    async def __aenter__(self) -> None:
        import asyncio

        # Another task's thread may hold the lock for long, waiting for room in the journal.
        while not self._writer.lock.acquire(blocking=False):
            await asyncio.sleep(ASYNC_POLL_SECONDS)
        try:
            self.__enter__()
        finally:
            self._writer.lock.release()

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        delivery = self._writer.delivery
        try:
            if error is None:
                return
            may_wait = self._writer.commit_may_wait or delivery.options.durability == "delivered"
            # A coroutine that is being destroyed cannot await anything.
            if may_wait and not isinstance(error, GeneratorExit):
                self._scope.has_failed = True
                if await in_thread(partial(self._fail, error), must_finish=True):
                    await in_thread(partial(self._await_delivery, error))
            else:
                self._fail(error)
        finally:
            self._leave()

    def _leave(self) -> None:
        self._writer.transactions.discard(self._scope)
        scopes.leave(self._scope)

    def _fail(self, error: BaseException) -> bool:
        """Returns whether there was anything to roll back."""
        writer, self._scope.has_failed = self._writer, True
        with writer.lock:
            if writer.closed:
                return False
            # After an interrupt, the journal may hold a change that has not taken effect yet.
            writer.ready()
            if writer.head.version == self._version:
                return False
            self._roll_back(error)
        return True

    def _await_delivery(self, error: BaseException) -> None:
        """The program's own error is the one to be seen, and a cancellation or an outage is not drawn out."""
        if isinstance(error, Exception) and not isinstance(error, NotDelivered):
            with suppress(NotDelivered):
                self._writer.acknowledge()

    def _roll_back(self, error: BaseException) -> None:
        writer = self._writer
        try:
            live = carried.with_changes(self._start, self._scope.others)
        except Conflict as overlap:
            raise Conflict(
                f"The failed transaction of agent {writer.agent_id!r} was not rolled back: "
                f"another thread or task changed {overlap.path or 'the whole state'} too.",
                path=overlap.path,
            ) from error
        cause = Cause("exception", type(error).__name__, error=error)
        # A full journal must not leave the failed changes standing.
        start = [Ref(writer.agent_id, self._version)]
        writer.commit(live, "rollback", self._intent, cause, parents=start, if_full="exceed")
