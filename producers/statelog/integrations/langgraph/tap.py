"""Listening to a run's stream, without changing what its caller gets.

A subgraph sends its chunks to the stream that it finds in its config, and so does a graph that we give one.
That is private to LangGraph, and has two side effects, which are made up for here.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from langgraph.config import get_config
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime

_STREAM, _RUNTIME = "__pregel_stream", "__pregel_runtime"
_MODES: Any = {"checkpoints", "values", "updates"}


class Tap:
    """`listen` gets each chunk in the loop's own thread, before the next step begins."""

    def __init__(self, listen: Callable[[Any], object]) -> None:
        self._listen = listen
        # The generator of an async run that streams its subgraphs.
        self.generator: Any = None

    def install(self, where: dict[str, Any], store: Any, options: dict[str, Any]) -> None:
        """`where` is the run's `configurable`, and `options` are the keywords of stream()."""
        # LangGraph takes a run with a stream for a subgraph's, and expects a runtime with the store.
        runtime = where.setdefault(_RUNTIME, Runtime(store=store))
        if _STREAM not in where and not options.get("subgraphs") and type(runtime) is Runtime:
            where[_RUNTIME] = _OwnEventsOnly(
                **{each.name: getattr(runtime, each.name) for each in fields(runtime)}
            )
        self._join(where)

    def _join(self, where: dict[str, Any]) -> None:
        where[_STREAM] = _TappedStream(self._hear, where.get(_STREAM))

    def _hear(self, chunk: Any) -> None:
        if self.generator is not None:
            # Such a run has put its own stream in the place of ours, for its subgraphs.
            loop = self.generator.ag_frame.f_locals.get("loop")
            if loop is not None and not isinstance(loop.config["configurable"].get(_STREAM), _TappedStream):
                self.generator = None
                for each in (loop, *getattr(loop, "tasks", {}).values()):
                    if not isinstance(each.config["configurable"].get(_STREAM), _TappedStream):
                        self._join(each.config["configurable"])
        self._listen(chunk)


class _TappedStream(StreamProtocol):
    def __init__(self, hear: Callable[[Any], object], outer: StreamProtocol | None) -> None:
        pass_on: Any = outer

        def both(chunk: Any) -> None:
            if chunk[1] in _MODES:
                hear(chunk)
            if outer is not None and chunk[1] in outer.modes:
                pass_on(chunk)

        super().__init__(both, _MODES | (outer.modes if outer else set()))


class _OwnEventsOnly(Runtime[Any]):
    """With a stream in their config, subgraphs would write custom events that nobody has asked for."""

    def merge(self, other: Runtime[Any]) -> Runtime[Any]:
        merged, levels = super().merge(other), _subgraph_levels()

        def write(chunk: Any) -> None:
            if _subgraph_levels() <= levels + 1:
                merged.stream_writer(chunk)

        return merged.override(stream_writer=write)


def _subgraph_levels() -> int:
    try:
        namespace = get_config()["configurable"].get("checkpoint_ns") or ""
    except (RuntimeError, KeyError):  # Outside any node.
        return 0
    return len([each for each in namespace.split("|") if each and not each.isdigit()])
