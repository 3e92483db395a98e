"""`logged(graph, log)`: the same graph, with a watcher on each of its runs."""

from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import aclosing, closing
from types import new_class
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackHandler
from langgraph._internal._config import ensure_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel

from statelog import adapter
from statelog.adapter import HeldLease
from statelog.integrations.langgraph.callbacks import ToolBarrier
from statelog.integrations.langgraph.saver import LoggedSaver
from statelog.integrations.langgraph.threads import WATCHER, Threads
from statelog.integrations.langgraph.watcher import Watcher
from statelog.integrations.recording import Tags
from statelog.log import Log
from statelog.options import Exclusive, Lease
from statelog_schemas.errors import InvalidInput

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])

# The key in `configurable` by which Agent Server, or a parent graph, gives a graph its checkpointer.
_CHECKPOINTER = "__pregel_checkpointer"


def logged(
    graph: Graph,
    log: Log,
    *,
    type: str = "langgraph",
    tags: Tags | None = None,
    secrets: Collection[str] = (),
    exclusive: Exclusive = False,
) -> Graph:
    """A copy of a compiled graph that logs its runs, states and calls. A fault in logging never fails it.

    A thread's id is its agent's id, or `thread/namespace` for a subgraph. `tags` may be a function of the
    run's config. Nothing else of the config is logged.

    With `exclusive`, runs of one thread take turns across machines. A run that does not get its turn, or
    that has lost it, does fail.
    """
    if not isinstance(graph, Pregel):
        name = graph.__class__.__name__
        raise InvalidInput(f"logged() takes a compiled graph, as builder.compile() returns, not {name}.")
    plain = getattr(graph, "_unlogged", graph.__class__)
    # LangGraph copies a graph by calling its class, so the settings go on a class of its own.
    settings = {"_unlogged": plain, "_threads": Threads(log, type, tags, secrets), "_exclusive": exclusive}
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
        lease = adapter.take_lease(*terms) if (terms := self._lease_terms(config)) else None
        watcher, failure = self._watch(graph, input, config, lease, options), None
        try:
            with closing(graph.stream(input, config, **options)) as chunks:
                yield from chunks
        except BaseException as error:
            failure = error
            raise
        finally:
            watcher.finish(failure)
            watcher.run.afterwards(lease.release if lease else None)
            failure = None
            watcher.run.settle()

    async def astream(self, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        graph, config = self._plain(config)
        watcher, failure = None, None
        if self._is_to_watch(config):
            lease = await adapter.atake_lease(*terms) if (terms := self._lease_terms(config)) else None
            watcher = self._watch(graph, input, config, lease, options)
            config["callbacks"] = _with(config["callbacks"], ToolBarrier(watcher))
        try:
            async with aclosing(graph.astream(input, config, **options)) as chunks:
                if watcher and options.get("subgraphs"):
                    watcher.tap.generator = chunks
                async for chunk in chunks:
                    yield chunk
        except BaseException as error:
            failure = error
            raise
        finally:
            if watcher:
                watcher.finish(failure)
                watcher.run.afterwards(lease.release if lease else None)
                can_wait, failure = isinstance(failure, Exception | None), None
                if can_wait:
                    await watcher.run.asettle()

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
        return WATCHER not in where and not (self.checkpointer and where.get("thread_id") is None)

    def _lease_terms(self, config: Any) -> tuple[Log, str, Lease | None] | None:
        where = config["configurable"]
        saver = where.get(_CHECKPOINTER) or self.checkpointer
        exclusive = self._exclusive or (isinstance(saver, LoggedSaver) and saver.exclusive)
        if not exclusive or where.get("thread_id") is None or "__pregel_task_id" in where:
            return None
        terms = exclusive if isinstance(exclusive, Lease) else None
        return self._threads.recorder.log, str(where["thread_id"]), terms

    def _watch(self, graph: Any, given: Any, config: Any, lease: HeldLease | None, options: Any) -> Watcher:
        watcher, where = Watcher(self._threads, given, config, lease), config["configurable"]
        with watcher.run.harmless():
            config["callbacks"], where[WATCHER] = _with(config.get("callbacks"), watcher), watcher
            watcher.tap.install(where, self.store, options)
            if lease:
                graph.checkpointer = self._logged_saver(self.checkpointer)
        return watcher

    def _with_logged_saver(self) -> Any:
        """An edit is no run, and only a checkpointer sees what it comes to."""
        graph: Any = object.__new__(self._unlogged)
        vars(graph).update(vars(self), checkpointer=self._logged_saver(self.checkpointer))
        return graph

    def _for_update(self, config: Any) -> Any:
        where = config.get("configurable", {})
        if _CHECKPOINTER not in where:
            return config
        return {**config, "configurable": {**where, _CHECKPOINTER: self._logged_saver(where[_CHECKPOINTER])}}

    def _logged_saver(self, saver: Any) -> Any:
        if not isinstance(saver, BaseCheckpointSaver) or isinstance(saver, LoggedSaver):
            return saver
        return LoggedSaver.sharing(saver, self._threads, self._exclusive)


def _with(callbacks: Any, handler: BaseCallbackHandler) -> Any:
    if callbacks is None or isinstance(callbacks, list):
        return [*(callbacks or ()), handler]
    manager = callbacks.copy()
    manager.add_handler(handler, inherit=True)
    return manager
