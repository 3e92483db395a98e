"""Follows one run of a graph under `logged()`, through its stream and its callbacks.

The stream gives the state after each step of the graph and of its subgraphs, in the loop's own thread, before
the next step begins. Each subgraph has a namespace, such as `research:<task id>`, with `|` between levels.
"""

import itertools
import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels import LastValue
from langgraph.constants import START
from langgraph.errors import GraphInterrupt
from langgraph.types import Command

from statelog.adapter import HeldLease
from statelog.integrations.langgraph import loops
from statelog.integrations.langgraph.callbacks import CallHandler
from statelog.integrations.langgraph.messages import is_from_langchain, missing_results, model_of, usage_of
from statelog.integrations.langgraph.steps import INPUT, as_channels, intent_after
from statelog.integrations.langgraph.tap import Tap
from statelog.integrations.langgraph.threads import WATCHER, Thread, Threads, namespaces_around, was_cut_short
from statelog.integrations.recording import current_run
from statelog.integrations.recording.run_guard import RunGuard
from statelog_schemas.errors import StatelogError

_INTERRUPT = "__interrupt__"
_serials = itertools.count()


@dataclass
class _Graph:
    """The graph or one of its subgraphs."""

    thread: Thread
    has_checkpoints: bool = False
    has_input: bool = False
    # The nodes that run in the current step.
    nodes: list[str] = field(default_factory=list)
    # Whether models in this step have reported their calls. If none has, its messages tell of them.
    has_heard_of_models: bool = False
    is_resuming: bool = False


class Watcher(CallHandler):
    """It is the callback handler of the run, and `tap` listens to its stream.

    `specs` are the graph's channels. After a rollback, it goes on with the run of the `earlier` watcher.
    """

    def __init__(
        self,
        threads: Threads,
        given: Any,
        config: Any,
        lease: HeldLease | None,
        specs: Mapping[str, Any],
        earlier: "Watcher | None" = None,
    ) -> None:
        super().__init__()
        self.serial, self.lease, self.tap = next(_serials), lease, Tap(self._hear)
        self._threads, self._input, self._config, self._specs = threads, given, config, specs
        where = config["configurable"]
        self._is_anonymous = where.get("thread_id") is None
        self._thread_id = f"langgraph-{os.urandom(6).hex()}" if self._is_anonymous else where["thread_id"]
        # A logged graph may itself be a subgraph, of one that is not.
        self._namespace = where.get("checkpoint_ns", "") if "__pregel_task_id" in where else ""
        self._resumes = given is None or isinstance(given, Command) or bool(where.get("__pregel_resuming"))
        self._lock = threading.RLock()
        self.root: Thread = earlier.root if earlier else self._begin(self._namespace, None)
        self._root, self.is_subgraph = _Graph(self.root), bool(self._namespace)
        self._graphs: dict[str, _Graph] = {}
        # The namespace of each subgraph, by the id that LangChain has for its run.
        self._subgraph_runs: dict[UUID, str] = {}
        self._interrupts: list[Any] | None = None
        self._has_models = False
        self.run = self.root.run
        self._guard = self.run.guard

    def successor(self, given: Any, config: Any) -> "Watcher":
        self.root.calls.ended.clear()
        return Watcher(self._threads, given, config, self.lease, self._specs, self)

    def note_answers(self) -> None:
        if self._resumes:
            self.root.note_answers(self._input)

    def guard_of(self, thread: Thread) -> RunGuard:
        """A node's thread may outlive a rollback. It then still meets the guard that was halted."""
        return self._guard if self._guard.halt else thread.run.guard

    def thread_at(self, metadata: Any) -> Thread:
        with self._lock:
            graph = self._graph_around(metadata.get("langgraph_checkpoint_ns", ""))
            self._take_input(graph, [])
        return graph.thread

    def _hear(self, chunk: tuple[tuple[str, ...], str, Any]) -> None:
        parts, mode, payload = chunk
        with self.run.harmless(), self._lock:
            graph = self._graph_at("|".join(parts))
            if mode == "checkpoints":
                self._checkpoint(graph, payload)
            elif isinstance(payload, dict) and _INTERRUPT in payload:
                if graph is self._root:
                    self._interrupts = [*(self._interrupts or ()), *payload[_INTERRUPT]]
            elif (
                mode == "updates"
                and isinstance(payload, dict)
                and payload.get("__metadata__", {}).get("cached")
            ):
                self._pass_over(graph, payload.values())
            elif mode == "values" and not graph.has_checkpoints and not self._resumes:
                self._step(graph, as_channels(payload), "")

    def finish(self, error: BaseException | None) -> None:
        with self._lock:
            if error is None and self._interrupts is not None:
                error = GraphInterrupt(self._interrupts)
            self.finish_subgraphs(error)
            with self.run.harmless():
                self._take_input(self._root, [])
                if not self._graphs and error is None:
                    self.run.lacks(
                        "The graph's state was not seen. This LangGraph may be too new for statelog."
                    )
            self._root.thread.finish(error, self._root.nodes)
            self._threads.forget(self._thread_id, self._namespace, self._root.thread)

    def finish_subgraphs(self, error: BaseException | None) -> None:
        with self._lock:
            for namespace in sorted(self._graphs, reverse=True):
                if self._graphs[namespace] is not self._root:
                    self._finish_subgraph(namespace, error)

    def on_chain_start(
        self, serialized: Any, inputs: Any, *, run_id: UUID, parent_run_id: Any = None, **about: Any
    ) -> None:
        metadata, tags = about.get("metadata") or {}, about.get("tags") or ()
        if not any(tag.startswith("graph:step:") for tag in tags):
            if _is_task(about.get("name"), metadata) and (thread := self._thread_of(metadata)):
                self.turnstile.hold(run_id, self.guard_of(thread))
            return
        if self._is_another_graphs():
            return
        namespace = metadata.get("langgraph_checkpoint_ns", "").rpartition("|")[0]
        with self._lock:
            graph = self._graphs.get(namespace) or self._graph_around(namespace)
            if namespace in self._graphs and graph is not self._root:
                self._subgraph_runs[parent_run_id] = namespace
            if not graph.has_checkpoints:
                graph.nodes.append(metadata.get("langgraph_node", ""))
        current_run.set(graph.thread.run)
        self.turnstile.hold(run_id, self.guard_of(graph.thread))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        if (namespace := self._subgraph_runs.pop(run_id, None)) is not None:
            self._finish_subgraph(namespace, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if (namespace := self._subgraph_runs.pop(run_id, None)) is not None:
            self._finish_subgraph(namespace, error)

    def _checkpoint(self, graph: _Graph, payload: Mapping[str, Any]) -> None:
        thread, channels = graph.thread, as_channels(payload["values"])
        own, source = payload["config"]["configurable"]["checkpoint_id"], payload["metadata"].get("source")
        if not graph.has_checkpoints:
            graph.has_checkpoints = True
            # A new input or a fork has made a checkpoint already. Any other is the one that was loaded.
            named = self._config["configurable"].get("checkpoint_id") if graph is self._root else ""
            thread.start_from(named or ("" if source in ("input", "fork") else own), channels)
            if source == "input" and graph is self._root and type(self._input) is dict:
                self._answer_cut_off_calls(channels)
            # An entrypoint waits at the checkpoint of its input.
            if source != "input" or (graph is self._root and self._resumes and not self._namespace):
                graph.has_input = True
                # Nodes that had finished before the run waited have had their calls logged.
                self._pass_over(graph, (each.get("result") for each in payload["tasks"]))
                graph.is_resuming = True
                thread.write("resumed", own)
            elif graph is self._root and list(payload["next"]) != [START]:
                # An entrypoint has no other checkpoint until it ends, so a rollback must find this one.
                self._take_input(graph, [])
                thread.write(INPUT, own)
        else:
            self._step(graph, channels, own)
        graph.nodes = list(payload["next"])

    def _answer_cut_off_calls(self, channels: Mapping[str, Any]) -> None:
        """Put before a new input the results of the calls that a stop or a rollback has left without one.

        LangGraph has no hook here that could be awaited. But it waits only if there is such a call, and as a
        rule the guard has opened the agent already.
        """
        for name, given in [*self._input.items()]:
            earlier, news = channels.get(name), _listed(given)
            if type(earlier) is not list or isinstance(self._specs.get(name), LastValue):
                continue
            with suppress(StatelogError):
                results = missing_results(earlier, news)
                if results and bool(self.run.look_back(was_cut_short)):
                    taken = loops.input_of_caller()
                    taken[name] = [*results, *_listed(taken[name])]

    def _pass_over(self, graph: _Graph, results: Iterable[Any]) -> None:
        """For the results of nodes that did not run just now."""
        for value in (value for each in results if isinstance(each, dict) for value in each.values()):
            graph.thread.calls.pass_over(each for each in _listed(value) if isinstance(each, BaseMessage))

    def _step(self, graph: _Graph, channels: Mapping[str, Any], checkpoint_id: str) -> None:
        thread, intent = graph.thread, intent_after(graph.nodes)
        news = thread.advance(channels)
        if intent == INPUT and not graph.has_input:
            self._take_input(graph, news)
        else:
            self._take_input(graph, [])
            thread.calls.note(thread.run, news, asks="", is_call=partial(self._is_unreported_call, graph))
        graph.nodes, graph.has_heard_of_models, graph.is_resuming = [], False, False
        thread.write(intent, checkpoint_id)

    def _is_unreported_call(self, graph: _Graph, message: Any) -> bool:
        """Whether a model's message tells of a call that no callback has."""
        if graph.has_heard_of_models or (graph.is_resuming and is_from_langchain(message)):
            return False
        # Where models do report, a message that names none and has no tokens is a canned answer.
        return not self._has_models or bool(model_of(message) or usage_of(message))

    def _take_input(self, graph: _Graph, news: Any) -> None:
        if not graph.has_input:
            graph.has_input, thread = True, graph.thread
            is_from_user = graph is self._root and thread.run.parent is None and not self._resumes
            if is_from_user and not thread.calls.note_input(thread.run, news):
                thread.run.note("user_input", given=self._input)

    def _graph_at(self, namespace: str) -> _Graph:
        if not self._graphs and not self._is_below_root(namespace):
            self._graphs[namespace] = self._root
        if namespace not in self._graphs:
            if namespace == self._namespace:
                return self._graphs.setdefault(namespace, self._root)
            parent = self._graph_around(namespace)
            self._take_input(parent, [])
            self._graphs[namespace] = _Graph(self._begin(namespace, parent.thread))
        return self._graphs[namespace]

    def _is_below_root(self, namespace: str) -> bool:
        """LangGraph may recast a subgraph's namespace, but only adds levels for deeper ones or a count."""
        levels = [each for each in namespace.split("|") if each and not each.isdigit()]
        return len(levels) > len([each for each in self._namespace.split("|") if each and not each.isdigit()])

    def _graph_around(self, namespace: str) -> _Graph:
        return next(filter(None, map(self._graphs.get, namespaces_around(namespace))), self._root)

    def _begin(self, namespace: str, parent: Thread | None) -> Thread:
        return self._threads.begin(
            self._config,
            self._thread_id,
            namespace,
            parent=parent,
            resumes=self._resumes,
            is_new=self._is_anonymous and not parent,
            exclusive=self.lease if self.lease and not parent else False,
        )

    def _finish_subgraph(self, namespace: str, error: BaseException | None) -> None:
        with self._lock:
            if graph := self._graphs.pop(namespace, None):
                graph.thread.finish(error)
                self._threads.forget(self._thread_id, namespace, graph.thread)

    def _thread_of(self, metadata: Any) -> Thread | None:
        return None if self._is_another_graphs() else self.thread_at(metadata)

    def _model_called(self, thread: Thread) -> None:
        with self._lock:
            self._has_models = True
            for graph in (self._root, *self._graphs.values()):
                graph.has_heard_of_models |= graph.thread in (thread, self._root.thread)

    def _is_another_graphs(self) -> bool:
        """A logged graph that a node runs for another thread inherits our callbacks, but logs for itself."""
        innermost = (var_child_runnable_config.get() or {}).get("configurable", {}).get(WATCHER)
        return innermost is not None and innermost.serial > self.serial


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_task(name: str | None, metadata: Mapping[str, Any]) -> bool:
    """Whether a function with `@task` begins. It is no step of the graph, and its path ends in True."""
    path = metadata.get("langgraph_path")
    return bool(path and path[-1] is True and name == metadata.get("langgraph_node"))
