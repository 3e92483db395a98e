"""The context managers behind Agent.mutate() and Agent.transaction()."""

from contextvars import ContextVar
from typing import Any

from statelog._state.drafts import draft_of
from statelog._write.turns import THREAD_WAIT_SECONDS
from statelog._write.writer import Writer
from statelog.cause import Cause
from statelog_schemas.errors import Conflict
from statelog_schemas.merge import three_way
from statelog_schemas.record import Ref
from statelog_schemas.state import values
from statelog_schemas.state.diff import Edits
from statelog_schemas.state.jsontext import Json

# The open blocks that this thread or task is inside. Tasks started in a block inherit them.
_inside: ContextVar[tuple[Any, ...]] = ContextVar("statelog_blocks", default=())


class Mutation:
    """One atomic change. Afterwards, `version` is the agent's version that holds it."""

    __slots__ = (
        "_base", "_cause", "_draft", "_edits", "_has_turn", "_intent", "_queue", "_turn", "_writer",
        "version",
    )  # fmt: skip

    def __init__(self, writer: Writer, intent: str, cause: Cause | None) -> None:
        self._writer, self._intent, self._cause = writer, intent, cause
        self._turn = writer.turn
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
        if not any(isinstance(block, Mutation) and block._holds(self._writer) for block in _inside.get()):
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
        _inside.set((*_inside.get(), self))
        return draft

    async def __aexit__(self, error_type: object, *_: object) -> None:
        import asyncio

        delivery = self._writer.delivery
        try:
            if error_type is None and delivery.append_may_wait:
                await asyncio.to_thread(self._commit)
            elif error_type is None:
                self._commit()
        finally:
            _inside.set(tuple(block for block in _inside.get() if block is not self))
            self._release()
            self._leave_queue()
        if error_type is None and delivery.options.durability == "delivered":
            await asyncio.to_thread(self._writer.acknowledge)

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
            writer.ready()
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
    """Takes back the changes made inside it if it fails. Those of other threads and tasks stay."""

    def __init__(self, writer: Writer, intent: str) -> None:
        self._writer, self._intent = writer, intent
        self._others: list[tuple[Json, Json]] = []

    def __enter__(self) -> None:
        writer = self._writer
        with writer.lock:
            writer.ready()
            self._start, self._version = writer.live, writer.head.version
            writer.observers.append(self._observe)
        _inside.set((*_inside.get(), self))

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        writer = self._writer
        try:
            with writer.lock:
                writer.observers.remove(self._observe)
                if error is not None and not writer.closed and writer.head.version != self._version:
                    self._roll_back(error)
        finally:
            _inside.set(tuple(block for block in _inside.get() if block is not self))

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.__exit__(_type, error, _traceback)

    def _observe(self, before: Json, after: Json) -> None:
        if self not in _inside.get():
            self._others.append((before, after))

    def _roll_back(self, error: BaseException) -> None:
        writer, live = self._writer, self._start
        try:
            for before, after in self._others:
                live = three_way.merge(before, live, after)
        except Conflict as overlap:
            raise Conflict(
                f"The failed transaction of agent {writer.agent_id!r} was not rolled back: "
                f"another thread or task changed {overlap.path or 'the whole state'} too.",
                path=overlap.path,
            ) from error
        cause = Cause("exception", type(error).__name__, error=error)
        writer.commit(live, "rollback", self._intent, cause, parents=[Ref(writer.agent_id, self._version)])
