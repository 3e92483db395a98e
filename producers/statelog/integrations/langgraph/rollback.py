"""Taking a thread back to the checkpoint of an earlier version.

The old checkpoint is copied, and the copy becomes the thread's latest. So the graph goes on from there on any
machine, and nothing is deleted. The results of nodes that were stored on the old checkpoint stay behind, and
those nodes run again.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint

from statelog.adapter import Details
from statelog.integrations.langgraph.steps import as_channels, logged_state
from statelog.integrations.langgraph.threads import CHECKPOINT, CHECKPOINTER, RELEASE, WATCHER, Thread
from statelog.integrations.recording.open_agent import OpenAgent
from statelog.integrations.recording.run_guard import RollbackDue
from statelog_schemas.errors import StatelogError, UnknownVersion
from statelog_schemas.messages.rulings import DirectiveJson
from statelog_schemas.state.pointer import MISSING

# How long an async checkpointer may take for one call, in case its event loop is blocked.
ANSWER_SECONDS_MAX = 60.0
_KEPT_METADATA = ("step", "parents", "counters_since_delta_snapshot")


class Rewinder:
    """Its methods wait, so an async run calls them on a thread and gives its `loop` for the checkpointer.

    `where` is the run's `configurable`.
    """

    def __init__(
        self, graph: Any, where: dict[str, Any], thread: Thread, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self._graph, self._where, self._thread, self._loop = graph, where, thread, loop
        self._saver = where.get(CHECKPOINTER) or graph.checkpointer
        self._target: CheckpointTuple | None = None

    @property
    def has_checkpointer(self) -> bool:
        return isinstance(self._saver, BaseCheckpointSaver)

    def obstacle_to(self, release: DirectiveJson) -> str:
        """Why the thread cannot go back, or "". It changes nothing."""
        version = release["rollback_to"] or 0
        try:
            checkpoint_id = self._thread.run.look_back(partial(_checkpoint_at, version))
            self._target = self._ask(self._saver, "get_tuple", self._config("", checkpoint_id))
        except Exception as error:
            return _reason(error)
        if self._target is None or self._target.checkpoint["id"] != checkpoint_id:
            return f"The checkpointer does not have the checkpoint of version {version}, {checkpoint_id}."
        return ""

    def carry_out(self, due: RollbackDue) -> bool:
        """Once the graph has come to rest. False if it has had to be refused after all."""
        run, release, target = self._thread.run, due.directive, self._target
        assert target is not None
        try:
            # The thread's own copy is last. A crash before it leaves the rollback to the next run.
            self._rewind_subgraphs(target.checkpoint["id"])
            copy_id = self._put_copy("", target)
        except Exception as error:
            run.guard.own.refuse(release, _reason(error))
            return False
        state = MISSING
        with run.harmless():
            snapshot = self._ask(self._graph, "get_state", self._config("", copy_id, self._saver))
            state, _ = logged_state(as_channels(snapshot.values), MISSING)
        details = Details(
            intent="released",
            cause=run.guard.own.rolled_back(release),
            parents=[(run.writer.target.id, release["rollback_to"])],
            ext={CHECKPOINT: copy_id, RELEASE: release["id"]},
        )
        run.go_back(state, details, due)
        return True

    def _rewind_subgraphs(self, checkpoint_id: str) -> None:
        """A subgraph with `checkpointer=True` remembers its calls. Any other starts anew by itself."""
        later: set[str] = set()
        earlier: dict[str, str] = {}
        for namespace, name in self._all_checkpoints():
            if namespace and ":" not in namespace and name > checkpoint_id:
                later.add(namespace)
            elif name < checkpoint_id:
                earlier[namespace] = max(name, earlier.get(namespace, ""))
        for namespace in later:
            saved = None
            if namespace in earlier:
                saved = self._ask(self._saver, "get_tuple", self._config(namespace, earlier[namespace]))
            self._put_copy(namespace, saved)

    def _all_checkpoints(self) -> list[tuple[str, str]]:
        """The namespace and the id of each."""

        def places(found: Iterable[CheckpointTuple]) -> list[tuple[str, str]]:
            return [(each.config["configurable"]["checkpoint_ns"], each.checkpoint["id"]) for each in found]

        async def aplaces(found: AsyncIterator[CheckpointTuple]) -> list[tuple[str, str]]:
            return [place async for each in found for place in places([each])]

        config = {"configurable": {"thread_id": str(self._where["thread_id"])}}
        with suppress(NotImplementedError):
            if self._loop is None:
                return places(self._saver.list(config))
            return asyncio.run_coroutine_threadsafe(aplaces(self._saver.alist(config)), self._loop).result()
        return []

    def _put_copy(self, namespace: str, saved: CheckpointTuple | None) -> str:
        """It has the same parent as the original, from whose writes a DeltaChannel is rebuilt."""
        copy, metadata, parent_id = empty_checkpoint(), {"step": -1, "parents": {}}, None
        if saved is not None:
            copy = {**saved.checkpoint, "id": copy["id"], "ts": copy["ts"]}
            metadata |= {name: value for name, value in saved.metadata.items() if name in _KEPT_METADATA}
            if saved.parent_config:
                parent_id = saved.parent_config["configurable"]["checkpoint_id"]
        config = self._config(namespace, parent_id or None)
        self._ask(self._saver, "put", config, copy, metadata | {"source": "fork"}, {})
        return copy["id"]

    def _config(self, namespace: str, checkpoint_id: str | None, saver: Any = None) -> Any:
        """With the watcher in it, a LoggedSaver confirms the run's lease and logs nothing."""
        place = {"checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
        where = {"thread_id": str(self._where["thread_id"]), WATCHER: self._where[WATCHER], **place}
        return {"configurable": where | ({CHECKPOINTER: saver} if saver else {})}

    def _ask(self, owner: Any, method: str, *arguments: Any) -> Any:
        """In an empty context, since LangGraph would take a caller inside a node for a subgraph."""
        if self._loop is None:
            return Context().run(getattr(owner, method), *arguments)
        coroutine = getattr(owner, f"a{method}")(*arguments)
        future = Context().run(asyncio.run_coroutine_threadsafe, coroutine, self._loop)
        try:
            return future.result(ANSWER_SECONDS_MAX)
        finally:
            future.cancel()


def _checkpoint_at(version: int, agent: OpenAgent) -> str:
    """A version that is no checkpoint, such as the start of a tool, has the state of the one before it."""
    for _, ext in agent.extensions_from(version):
        if name := ext.get(CHECKPOINT):
            return name
    raise UnknownVersion(f"The thread had no checkpoint yet at version {version}.")


def _reason(error: Exception) -> str:
    if isinstance(error, StatelogError):
        return str(error)
    return f"The checkpointer failed with {type(error).__name__}: {error}"
