"""`logged(graph, log)`: the same graph, with a watcher on each of its runs."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import aclosing, closing
from types import new_class
from typing import Any, TypeVar

from langgraph._internal._config import ensure_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel

from statelog.adapter import HeldLease
from statelog.integrations.langgraph.attempts import Attempts
from statelog.integrations.langgraph.pools import guard_in_pools
from statelog.integrations.langgraph.saver import LoggedSaver
from statelog.integrations.langgraph.threads import CHECKPOINTER, WATCHER, Threads, ThreadTurn
from statelog.integrations.langgraph.tools import follow_tools
from statelog.integrations.recording import Guarded, Tags
from statelog.integrations.recording.run_guard import RunGuard
from statelog.log import Log
from statelog.options import Exclusive
from statelog_schemas.errors import InvalidInput

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])


def logged(
    graph: Graph,
    log: Log,
    *,
    type: str = "langgraph",
    tags: Tags | None = None,
    secrets: Collection[str] = (),
    exclusive: Exclusive = False,
    guarded: Guarded = (),
) -> Graph:
    """A copy of a compiled graph that logs its runs, states and calls. A fault in logging never fails it.

    A thread's id is its agent's id, or `thread/namespace` for a subgraph. `tags` may be a function of the
    run's config. Nothing else of the config is logged.

    With `exclusive`, runs of one thread take turns across machines. A run that does not get its turn, or
    that has lost it, does fail.

    The tools in `guarded` wait for a verdict. A run waits while it is paused, raises Stopped if it is
    stopped, and goes on from an earlier checkpoint if it is rolled back.
    """
    if not isinstance(graph, Pregel):
        name = graph.__class__.__name__
        raise InvalidInput(f"logged() takes a compiled graph, as builder.compile() returns, not {name}.")
    threads = Threads(log, type, tags, secrets, guarded)
    follow_tools()
    guard_in_pools(threads.recorder.guarded)
    plain = getattr(graph, "_unlogged", graph.__class__)
    # LangGraph copies a graph by calling its class, so the settings go on a class of its own.
    settings = {"_unlogged": plain, "_threads": threads, "_exclusive": exclusive}
    made = new_class(plain.__name__, (_Logging, plain), exec_body=lambda members: members.update(settings))
    copy: Graph = object.__new__(made)
    vars(copy).update(vars(graph))
    return copy


class _Logging:
    """Every other way to run or to edit a graph comes down to one of these four methods."""

    _unlogged: type
    _threads: Threads
    _exclusive: Exclusive
    config: Any
    checkpointer: Any
    store: Any

    def stream(self, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        graph, config = self._plain(config)
        if not self._is_to_watch(config):
            yield from graph.stream(input, config, **options)
            return
        lease = self._turn(config).take()
        attempts, failure = self._attempts(graph, input, config, options, lease), None
        try:
            while True:
                try:
                    attempts.run.guard.check()
                    with closing(graph.stream(*attempts.start(), **options)) as chunks:
                        yield from _until_left(chunks, attempts.run.guard)
                    return attempts.run.guard.raise_halt()
                except BaseException as error:
                    attempts.take(error)
                attempts.roll_back()
        except BaseException as error:
            failure = error
            raise
        finally:
            attempts.finish(failure)
            failure = None
            attempts.run.settle()

    async def astream(self, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        graph, config = self._plain(config)
        if not self._is_to_watch(config):
            async with aclosing(graph.astream(input, config, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        lease = await self._turn(config).atake()
        attempts = self._attempts(graph, input, config, options, lease, asyncio.get_running_loop())
        failure = None
        try:
            while True:
                try:
                    await attempts.run.guard.acheck()
                    async with aclosing(graph.astream(*attempts.start(), **options)) as chunks:
                        if options.get("subgraphs"):
                            attempts.watcher.tap.generator = chunks
                        async for chunk in chunks:
                            yield chunk
                    attempts.run.guard.raise_halt()
                    return
                except BaseException as error:
                    attempts.take(error)
                await asyncio.to_thread(attempts.roll_back)
        except BaseException as error:
            failure = error
            raise
        finally:
            attempts.finish(failure)
            can_wait, failure = isinstance(failure, Exception | None), None
            if can_wait:
                await attempts.run.asettle()

    def bulk_update_state(self, config: Any, supersteps: Any) -> Any:
        graph = self._with_logged_saver()
        return graph.bulk_update_state(self._for_update(config), supersteps)

    async def abulk_update_state(self, config: Any, supersteps: Any) -> Any:
        graph = self._with_logged_saver()
        return await graph.abulk_update_state(self._for_update(config), supersteps)

    def _plain(self, config: Any) -> tuple[Any, Any]:
        """The graph as it was, and the whole config for one run of it."""
        graph: Any = object.__new__(self._unlogged)
        vars(graph).update(vars(self), config=None)
        return graph, ensure_config(self.config, config)

    def _is_to_watch(self, config: Any) -> bool:
        """A logged graph around this one sees it anyway, and LangGraph refuses a run that lacks a thread."""
        where = config["configurable"]
        if around := where.get(WATCHER):
            around.run.guard.also_guard(self._threads.recorder.guarded)
        return not around and not (self.checkpointer and where.get("thread_id") is None)

    def _turn(self, config: Any) -> ThreadTurn:
        where = config["configurable"]
        saver = where.get(CHECKPOINTER) or self.checkpointer
        exclusive = self._exclusive or (isinstance(saver, LoggedSaver) and saver.exclusive)
        return self._threads.turn_of(where, exclusive, "__pregel_task_id" in where)

    def _attempts(
        self, graph: Any, given: Any, config: Any, options: Any, lease: HeldLease | None, loop: Any = None
    ) -> Attempts:
        if lease:
            graph.checkpointer = self._logged_saver(self.checkpointer)
        return Attempts(self._threads, graph, given, config, options, lease, loop)

    def _with_logged_saver(self) -> Any:
        """An edit is no run, and only a checkpointer sees what it comes to."""
        graph: Any = object.__new__(self._unlogged)
        vars(graph).update(vars(self), checkpointer=self._logged_saver(self.checkpointer))
        return graph

    def _for_update(self, config: Any) -> Any:
        where = config.get("configurable", {})
        if CHECKPOINTER not in where:
            return config
        return {**config, "configurable": {**where, CHECKPOINTER: self._logged_saver(where[CHECKPOINTER])}}

    def _logged_saver(self, saver: Any) -> Any:
        if not isinstance(saver, BaseCheckpointSaver) or isinstance(saver, LoggedSaver):
            return saver
        return LoggedSaver.sharing(saver, self._threads, self._exclusive)


def _until_left(chunks: Iterator[Any], guard: RunGuard) -> Iterator[Any]:
    """Closing a graph's stream waits for the threads of its nodes, so those that are paused must give up."""
    try:
        for chunk in chunks:  # noqa: UP028 - `yield from` would close the stream first.
            yield chunk
    except GeneratorExit:
        guard.is_abandoned = True
        raise
