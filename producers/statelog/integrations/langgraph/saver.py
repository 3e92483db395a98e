"""The checkpointer that passes every call on, and logs each checkpoint once it is saved."""

import asyncio
import copy
import inspect
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Self

from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple

from statelog import adapter
from statelog.adapter import HeldLease
from statelog.integrations.langgraph import channels, loops
from statelog.integrations.langgraph.checkpoints import CheckpointLog
from statelog.integrations.langgraph.threads import WATCHER, Threads
from statelog.integrations.recording import Tags
from statelog.log import Log
from statelog.options import Exclusive
from statelog_schemas.errors import Unavailable, UnknownAgent

# A checkpointer is judged by the methods that its class defines, so the wrapper has only those of its own.
_OPTIONAL = ("delete_for_runs", "copy_thread", "prune", "get_transcript", "get_delta_channel_history")


class LoggedSaver(BaseCheckpointSaver[Any]):
    """Wraps any checkpointer. No failure to log reaches the graph: the next step that is logged catches up.

    A thread's id is its agent's id, or `thread/namespace` for a subgraph. `tags` may be a function of the
    run's config. Nothing else of the config is logged.

    With `exclusive`, runs of one thread take turns across machines. A run that does not get its turn, or
    that has lost it, does fail.

    Before each step, a run waits while it is paused, and raises Stopped if it is stopped. It cannot be rolled
    back, and has no guarded tools.

    `logged()` sees more than a checkpointer can. Under it, this one logs no runs.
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
        self.saver, self.serde, self.exclusive = saver, saver.serde, exclusive
        self._threads = Threads(log, type, tags, secrets)
        # By thread, the lease of the run that has its turn.
        self._leases: dict[str, HeldLease] = {}
        self._takes_path = "task_path" in inspect.signature(saver.put_writes).parameters
        self._async_takes_path = "task_path" in inspect.signature(saver.aput_writes).parameters

    @classmethod
    def sharing(cls, saver: BaseCheckpointSaver[Any], threads: Threads, exclusive: Exclusive) -> Self:
        """One that logs as a graph from logged() does."""
        made = cls(saver, threads.recorder.log, exclusive=exclusive)
        made._threads = threads
        return made

    def __getattr__(self, name: str) -> Any:
        """Such as setup()."""
        if name == "saver" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.saver, name)

    @property
    def config_specs(self) -> Any:
        return self.saver.config_specs

    def get_next_version(self, current: Any, channel: None) -> Any:
        # A subclass may load checkpoints in another task, so that get_tuple() has not seen the loop.
        with self._harmless():
            if (loop := loops.unfollowed_caller()) and WATCHER not in loop.config["configurable"]:
                self._follow(loop, None)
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
        if (loop := self._beginning_loop(config)) is None:
            return self.saver.get_tuple(config)
        lease = self._threads.turn_of(config["configurable"], self.exclusive, loop.is_nested).take()
        with self._beginning(loop, lease):
            return self.saver.get_tuple(config)

    async def aget_tuple(self, config: Any) -> CheckpointTuple | None:
        if (loop := self._beginning_loop(config)) is None:
            return await self.saver.aget_tuple(config)
        lease = await self._threads.turn_of(config["configurable"], self.exclusive, loop.is_nested).atake()
        with self._beginning(loop, lease):
            return await self.saver.aget_tuple(config)

    def put(self, config: Any, checkpoint: Checkpoint, metadata: Any, new_versions: Any) -> Any:
        if lease := self._lease_of(config):
            _confirm(lease)
        saved = self.saver.put(config, checkpoint, metadata, new_versions)
        if WATCHER in config["configurable"]:
            return saved
        log, apart = self._log_for(config)
        try:
            with log.run.harmless():
                if log.needs_parent(config, metadata) and (parent := self.saver.get_tuple(config)):
                    earlier = channels.read_apart(channels.stored_apart(log.specs), self.saver, config)
                    log.start_from(
                        parent.checkpoint, channels.values_of(parent.checkpoint, log.specs, earlier)
                    )
                now = apart or channels.read_apart(channels.stored_apart(log.specs), self.saver, saved)
                log.log(config, checkpoint, metadata, channels.values_of(checkpoint, log.specs, now))
        finally:
            if apart is None:
                log.finish(None)
        log.run.settle()
        return saved

    async def aput(self, config: Any, checkpoint: Checkpoint, metadata: Any, new_versions: Any) -> Any:
        if lease := self._lease_of(config):
            await asyncio.to_thread(_confirm, lease)
        saved = await self.saver.aput(config, checkpoint, metadata, new_versions)
        if WATCHER in config["configurable"]:
            return saved
        log, apart = self._log_for(config)
        try:
            with log.run.harmless():
                if log.needs_parent(config, metadata) and (parent := await self.saver.aget_tuple(config)):
                    earlier = await channels.aread_apart(channels.stored_apart(log.specs), self.saver, config)
                    log.start_from(
                        parent.checkpoint, channels.values_of(parent.checkpoint, log.specs, earlier)
                    )
                now = apart or await channels.aread_apart(channels.stored_apart(log.specs), self.saver, saved)
                log.log(config, checkpoint, metadata, channels.values_of(checkpoint, log.specs, now))
        finally:
            if apart is None:
                log.finish(None)
        await log.run.asettle()
        return saved

    def put_writes(
        self, config: Any, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.saver.put_writes(config, writes, task_id, *([task_path] if self._takes_path else []))

    async def aput_writes(
        self, config: Any, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self.saver.aput_writes(
            config, writes, task_id, *([task_path] if self._async_takes_path else [])
        )

    def delete_thread(self, thread_id: str) -> None:
        """Also ends the thread's agent. Its history stays: `statelog erase` removes that."""
        self.saver.delete_thread(thread_id)
        self._end_agent(str(thread_id))

    async def adelete_thread(self, thread_id: str) -> None:
        await self.saver.adelete_thread(thread_id)
        await asyncio.to_thread(self._end_agent, str(thread_id))

    def _beginning_loop(self, config: Any) -> Any:
        return None if WATCHER in config["configurable"] else loops.unfollowed_caller()

    @contextmanager
    def _beginning(self, loop: Any, lease: HeldLease | None) -> Iterator[None]:
        """Around the loading of a run's first checkpoint. The lease then stays until the run ends."""
        try:
            yield
        except BaseException:
            if lease:
                lease.release()
            raise
        with self._harmless():
            self._follow(loop, lease)

    def _follow(self, loop: Any, lease: HeldLease | None) -> None:
        specs = channels.users_specs(loop.specs)
        log = CheckpointLog(self._threads, loop.config, specs, loop, lease or self.exclusive)
        if lease:
            self._leases[lease.agent_id] = lease

        def end(error: BaseException | None) -> None:
            log.finish(error)
            log.run.settle()
            if lease:
                if self._leases.get(lease.agent_id) is lease:
                    del self._leases[lease.agent_id]
                lease.release()

        loops.follow(loop, log, end)
        loops.guard_steps(loop, log.run.guard)

    def _log_for(self, config: Any) -> tuple[CheckpointLog, channels.Specs | None]:
        """With the channels that are stored apart, or None for a checkpoint that no loop has made."""
        if (made := loops.saving.get()) and made.follower.is_for(self._threads, config):
            return made.follower, made.apart
        exclusive = self._leases.get(str(config["configurable"]["thread_id"]), self.exclusive)
        return CheckpointLog(self._threads, config, channels.specs_of_caller(), None, exclusive), None

    def _lease_of(self, config: Any) -> HeldLease | None:
        where = config["configurable"]
        if watcher := where.get(WATCHER):
            lease: HeldLease | None = watcher.lease
            return lease
        made = loops.saving.get()
        return (made and made.follower.lease) or self._leases.get(str(where["thread_id"]))

    def _end_agent(self, thread_id: str) -> None:
        with self._harmless(), suppress(UnknownAgent):
            adapter.open_agent(self._threads.recorder.log, thread_id, exclusive=self.exclusive).end(
                "thread_deleted"
            )

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._threads.recorder.faults.warn(error)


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
