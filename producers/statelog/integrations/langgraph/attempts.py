"""One invoke() or stream() of a logged graph. After a rollback it starts the graph again, as the same run."""

import asyncio
from dataclasses import replace
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from statelog.adapter import HeldLease
from statelog.integrations.langgraph.callbacks import Halted
from statelog.integrations.langgraph.rollback import Rewinder
from statelog.integrations.langgraph.threads import WATCHER, Threads
from statelog.integrations.langgraph.watcher import Watcher

# The keys in `configurable` that start a run from an older checkpoint.
_PLACE = ("checkpoint_id", "checkpoint_map")


class Attempts:
    """`graph` is the plain one, and `options` are the keywords of stream(). An async run gives its `loop`."""

    def __init__(
        self,
        threads: Threads,
        graph: Any,
        given: Any,
        config: Any,
        options: dict[str, Any],
        lease: HeldLease | None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self._threads, self._graph, self._config, self._options = threads, graph, config, options
        # The watcher may add to the input.
        self._input, self._lease = dict(given) if type(given) is dict else given, lease
        self._has_started = False
        self.watcher = Watcher(threads, self._input, config, lease, graph.channels)
        self.run = self.watcher.run
        where = config["configurable"] | {WATCHER: self.watcher}
        self._rewinder = Rewinder(graph, where, self.watcher.root, loop)
        guard = self.run.guard
        guard.obstacle_to = self._rewinder.obstacle_to
        if not self._rewinder.has_checkpointer:
            guard.own.cannot_roll_back = "The graph has no checkpointer, and so no checkpoint to go back to."
        elif not self.watcher.is_subgraph:
            guard.own.cannot_roll_back = ""
        with self.run.harmless():
            guard.meet_tools(lambda: _tool_names(graph))

    def start(self) -> tuple[Any, Any]:
        """The input and the config for the plain graph."""
        self._has_started, watcher = True, self.watcher
        where = self._config["configurable"] | {WATCHER: watcher}
        config = self._config | {"configurable": where}
        config["callbacks"] = _with(config.get("callbacks"), watcher, watcher.turnstile)
        with self.run.harmless():
            watcher.note_answers()
            watcher.tap.install(where, self._graph.store, self._options)
        return self._input, config

    def take(self, error: BaseException) -> None:
        """Raise what the caller is to get for an error. It returns only if a rollback is due."""
        halt = self.run.guard.halt
        if halt is None or not isinstance(error, Exception | Halted | BaseExceptionGroup):
            raise error
        if self.run.guard.due_rollback is None:
            raise halt from None

    def roll_back(self) -> None:
        """It waits. A graph that was under way then goes on, and one that was not takes its input."""
        due = self.run.guard.due_rollback
        assert due is not None
        self.watcher.finish_subgraphs(due)
        is_done = self._rewinder.carry_out(due)
        self.run.guard = self.run.guard.renewed()
        if self._has_started:
            where = {name: each for name, each in self._config["configurable"].items() if name not in _PLACE}
            others = {name: each for name, each in self._config.items() if name != "run_id"}
            self._input, self._config = None, others | {"configurable": where}
        elif is_done and isinstance(self._input, Command):
            # The question is gone, and its answer must not be taken for that to the next one.
            rest = replace(self._input, resume=None)
            self._input = rest if rest.update or rest.goto else None
        self.watcher = self.watcher.successor(self._input, self._config)

    def finish(self, error: BaseException | None) -> None:
        self.watcher.finish(error)
        self.run.afterwards(self._lease.release if self._lease else None)


def _tool_names(graph: Any) -> list[str]:
    graphs = [graph, *(each for _, each in graph.get_subgraphs(recurse=True))]
    nodes = (node.bound for each in graphs for node in getattr(each, "nodes", {}).values())
    return [name for each in nodes if isinstance(each, ToolNode) for name in each.tools_by_name]


def _with(callbacks: Any, *handlers: BaseCallbackHandler) -> Any:
    if callbacks is None or isinstance(callbacks, list):
        return [*(callbacks or ()), *handlers]
    manager = callbacks.copy()
    for each in handlers:
        manager.add_handler(each, inherit=True)
    return manager
