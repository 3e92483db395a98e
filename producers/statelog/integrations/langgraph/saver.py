"""The checkpointer that passes every call on, and logs each checkpoint once it is saved."""

import asyncio
import copy
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Self

from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple

from statelog.adapter import HeldLease
from statelog.integrations.langgraph import channels
from statelog.integrations.langgraph.run_leases import RunLeases
from statelog.integrations.langgraph.threads import Tags, Thread, Threads
from statelog.log import Log
from statelog.options import Exclusive
from statelog_schemas.errors import StatelogError, Unavailable

# A checkpointer is judged by the methods that its class defines, so the wrapper has only those of its own.
_OPTIONAL = ("delete_for_runs", "copy_thread", "prune", "get_transcript", "get_delta_channel_history")
_RUN_STOPPED = ("__interrupt__", "__error__")

logger = logging.getLogger("statelog")


class LoggedSaver(BaseCheckpointSaver[Any]):
    """Wraps any checkpointer. No failure to log reaches the graph: the next step that is logged catches up.

    A thread's id is its agent's id, or `thread/namespace` for a subgraph. `tags` may be a function of the
    run's config. Nothing else of the config is logged.

    With `exclusive`, runs of one thread take turns across machines. A run that does not get its turn, or
    that has lost it, does fail.
    """

    def __new__(cls, saver: Any = None, *_: Any, **__: Any) -> Self:
        made: Self = super().__new__(cls if saver is None else _fitted(cls, type(saver)))  # type: ignore[arg-type]
        return made

    def __init__(
        self,
        saver: BaseCheckpointSaver[Any],
        log: Log,
        *,
        type: str = "langgraph",
        tags: Tags | None = None,
        secrets: Collection[str] = (),
        exclusive: Exclusive = False,
    ) -> None:
        self.saver, self.serde = saver, saver.serde
        self._leases = RunLeases(log, exclusive)
        self._threads = Threads(log, type, tags or {}, secrets, self._leases)
        self._takes_path = "task_path" in inspect.signature(saver.put_writes).parameters
        self._async_takes_path = "task_path" in inspect.signature(saver.aput_writes).parameters
        self._failures: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        """Such as setup()."""
        if name == "saver" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.saver, name)

    @property
    def config_specs(self) -> Any:
        return self.saver.config_specs

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.saver.get_next_version(current, channel)

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        clone = copy.copy(self)
        clone.saver = self.saver.with_allowlist(extra_allowlist)
        clone.serde = clone.saver.serde
        return clone

    def list(self, config: Any, **filters: Any) -> Iterator[CheckpointTuple]:
        return self.saver.list(config, **filters)

    def alist(self, config: Any, **filters: Any) -> AsyncIterator[CheckpointTuple]:
        return self.saver.alist(config, **filters)

    def get_tuple(self, config: Any) -> CheckpointTuple | None:
        if (run := self._leases.run_that_begins(config)) is None:
            return self._loaded(config, self.saver.get_tuple(config))
        with self._turn(run, config, self._leases.take(config)):
            return self._loaded(config, self.saver.get_tuple(config))

    async def aget_tuple(self, config: Any) -> CheckpointTuple | None:
        if (run := self._leases.run_that_begins(config)) is None:
            return self._loaded(config, await self.saver.aget_tuple(config))
        with self._turn(run, config, await self._leases.atake(config)):
            return self._loaded(config, await self.saver.aget_tuple(config))

    def put(self, config: Any, checkpoint: Checkpoint, metadata: Any, new_versions: Any) -> Any:
        if lease := self._leases.held(config):
            _confirm(lease)
        saved = self.saver.put(config, checkpoint, metadata, new_versions)
        with self._harmless():
            thread = self._threads.of(config)
            if self._threads.branches(thread, config) and (parent := self.saver.get_tuple(config)):
                self._threads.roll_back(thread, config, self._values(thread, parent.checkpoint, config))
            state = self._values(thread, checkpoint, saved)
            self._threads.log(thread, config, checkpoint, metadata.get("source", ""), state)
        if self._took_own_lease(config):
            self._release(config)
        return saved

    async def aput(self, config: Any, checkpoint: Checkpoint, metadata: Any, new_versions: Any) -> Any:
        if lease := self._leases.held(config):
            await asyncio.to_thread(_confirm, lease)
        saved = await self.saver.aput(config, checkpoint, metadata, new_versions)
        with self._harmless():
            threads, thread = self._threads, self._threads.of(config)
            branches = await asyncio.to_thread(threads.branches, thread, config)
            if branches and (parent := await self.saver.aget_tuple(config)):
                state = await self._avalues(thread, parent.checkpoint, config)
                await asyncio.to_thread(threads.roll_back, thread, config, state)
            state = await self._avalues(thread, checkpoint, saved)
            await asyncio.to_thread(
                threads.log, thread, config, checkpoint, metadata.get("source", ""), state
            )
        if self._took_own_lease(config):
            await asyncio.to_thread(self._release, config)
        return saved

    def put_writes(
        self, config: Any, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.saver.put_writes(config, writes, task_id, *([task_path] if self._takes_path else []))
        if any(channel in _RUN_STOPPED for channel, _ in writes):
            self._release(config)

    async def aput_writes(
        self, config: Any, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self.saver.aput_writes(
            config, writes, task_id, *([task_path] if self._async_takes_path else [])
        )
        if any(channel in _RUN_STOPPED for channel, _ in writes):
            await asyncio.to_thread(self._release, config)

    def delete_thread(self, thread_id: str) -> None:
        """Also ends the thread's agent. Its history stays: `statelog erase` removes that."""
        self.saver.delete_thread(thread_id)
        with self._harmless():
            self._threads.end(str(thread_id))

    async def adelete_thread(self, thread_id: str) -> None:
        await self.saver.adelete_thread(thread_id)
        with self._harmless():
            await asyncio.to_thread(self._threads.end, str(thread_id))

    @contextmanager
    def _turn(self, run: Any, config: Any, lease: HeldLease) -> Iterator[None]:
        """Around the loading of a run's first checkpoint. The lease then stays until the run ends."""
        thread = {"configurable": {"thread_id": lease.agent_id}}

        def end() -> None:
            if self._leases.held(thread) is lease:
                self._release(thread)
            self._leases.give_back(lease)

        try:
            # An agent that a frozen run has left open is of another lease.
            self._release(config)
            yield
        except BaseException:
            end()
            raise
        channels.at_end(run, end)

    def _took_own_lease(self, config: Any) -> bool:
        """As for update_state(), which no run surrounds."""
        exclusive = self._leases.of(config)
        return bool(exclusive) and not isinstance(exclusive, HeldLease)

    def _loaded(self, config: Any, found: CheckpointTuple | None) -> CheckpointTuple | None:
        with self._harmless():
            thread = self._threads.of(config)
            thread.specs = channels.specs_of_caller() or thread.specs
            if found is not None:
                thread.remember(found.checkpoint)
        return found

    def _values(self, thread: Thread, checkpoint: Checkpoint, config: Any) -> dict[str, Any]:
        apart = channels.read_apart(channels.stored_apart(thread.specs), self.saver, config)
        return channels.values_of(checkpoint, thread.specs, apart)

    async def _avalues(self, thread: Thread, checkpoint: Checkpoint, config: Any) -> dict[str, Any]:
        apart = await channels.aread_apart(channels.stored_apart(thread.specs), self.saver, config)
        return channels.values_of(checkpoint, thread.specs, apart)

    def _release(self, config: Any) -> None:
        with self._harmless():
            self._threads.release(self._threads.of(config))

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            level = logging.DEBUG if type(error).__name__ in self._failures else logging.WARNING
            self._failures.add(type(error).__name__)
            logger.log(
                level, "A step was not logged. %s", error, exc_info=not isinstance(error, StatelogError)
            )


def _confirm(lease: HeldLease) -> None:
    """A run that has lost its turn must save no checkpoint. One that cannot tell goes on."""
    with suppress(Unavailable):
        lease.confirm()


@cache
def _fitted(wrapper: type, inner: type) -> type:
    names = (name for each in _OPTIONAL for name in (each, f"a{each}"))
    own = [
        name for name in names if getattr(inner, name, None) is not getattr(BaseCheckpointSaver, name, None)
    ]
    return type(wrapper.__name__, (wrapper,), {name: _passed_on(name) for name in own})


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: getattr(self.saver, name)(*arguments, **keywords)
