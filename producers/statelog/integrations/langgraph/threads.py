"""The agent behind each of LangGraph's threads, open for as long as a run lasts."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from langgraph.checkpoint.base import Checkpoint

from statelog import adapter
from statelog.adapter import Details, Encoded
from statelog.agent import Agent
from statelog.integrations.langgraph.channels import Specs, has_next
from statelog.integrations.langgraph.run_leases import RunLeases
from statelog.integrations.langgraph.steps import NodeProgress, intent_of, logged_state
from statelog.log import Log
from statelog_schemas.errors import UnknownAgent
from statelog_schemas.record import Ref
from statelog_schemas.state.pointer import MISSING

Tags = Mapping[str, str] | Callable[[Any], Mapping[str, str]]

# The key in a record's `ext` for its checkpoint's id.
CHECKPOINT = "checkpoint"
THREADS_MAX = 1000
SEARCHED_VERSIONS_MAX = 1000


@dataclass
class Thread:
    agent_id: str
    lock: threading.Lock = field(default_factory=threading.Lock)
    specs: Specs | None = None
    agent: Agent | None = None
    # The checkpoint that the agent's state is of. Ids grow with time.
    last: str = ""
    # By id, for the checkpoints that were last saved and last loaded.
    progress: dict[str, NodeProgress] = field(default_factory=dict)

    def remember(self, checkpoint: Checkpoint) -> NodeProgress:
        progress = NodeProgress.of(checkpoint)
        # LangGraph goes on changing the checkpoint that it has loaded.
        progress = progress._replace(seen={node: dict(seen) for node, seen in progress.seen.items()})
        self.progress = dict([*self.progress.items(), (checkpoint["id"], progress)][-4:])
        return progress


class Threads:
    def __init__(
        self, log: Log, agent_type: str, tags: Tags, secrets: Collection[str], leases: RunLeases
    ) -> None:
        self._log, self._type, self._tags = log, agent_type, tags
        self._secrets, self._leases = secrets, leases
        self._lock = threading.Lock()
        self._threads: dict[str, Thread] = {}

    def of(self, config: Any) -> Thread:
        where = config["configurable"]
        agent_id = "/".join(filter(None, (str(where["thread_id"]), where.get("checkpoint_ns"))))
        with self._lock:
            thread = self._threads[agent_id] = self._threads.pop(agent_id, Thread(agent_id))
            idle = self._threads.pop(next(iter(self._threads))) if len(self._threads) > THREADS_MAX else None
        if idle is not None:
            self.release(idle)
        return thread

    def branches(self, thread: Thread, config: Any) -> bool:
        """Whether the next checkpoint continues an older one than the agent's state is of."""
        parent = config["configurable"].get("checkpoint_id") or ""
        with thread.lock:
            if parent > thread.last:
                self._close(thread)  # Another process may have gone on with the thread.
            if parent and thread.agent is None:
                with suppress(UnknownAgent):
                    self._open(thread, config, MISSING)
            return "" < parent < thread.last

    def roll_back(self, thread: Thread, config: Any, channels: dict[str, Any]) -> None:
        parent = config["configurable"]["checkpoint_id"]
        with thread.lock:
            agent = self._open(thread, config, MISSING)
            found = next((version for version, name in self._logged(thread) if name <= parent), None)
            parents = [] if found is None else [Ref(thread.agent_id, found)]
            state, _ = logged_state(channels, adapter.encoded_state(agent))
            details = Details(intent="branched", parents=parents, ext={CHECKPOINT: parent})
            adapter.write(agent, Encoded(state), details, "rollback")
            thread.last = parent

    def log(
        self, thread: Thread, config: Any, checkpoint: Checkpoint, source: str, channels: dict[str, Any]
    ) -> None:
        before = thread.progress.get(config["configurable"].get("checkpoint_id") or "")
        intent, ext = intent_of(source, before, thread.remember(checkpoint)), {CHECKPOINT: checkpoint["id"]}
        with thread.lock:
            if thread.agent is None:
                state, cause = logged_state(channels, MISSING)
                self._open(thread, config, Encoded(state), Details(intent=intent, cause=cause, ext=ext))
            assert thread.agent is not None
            if thread.last != checkpoint["id"] or source != "input":
                logged = adapter.encoded_state(thread.agent)
                state, cause = logged_state(channels, logged)
                # A run's first checkpoint is of the state before its input, and seldom has news.
                if state != logged or (source != "input" and thread.last != checkpoint["id"]):
                    adapter.write(thread.agent, Encoded(state), Details(intent=intent, cause=cause, ext=ext))
            thread.last = checkpoint["id"]
            if not has_next(checkpoint):
                # A namespace with a task's id is used by one call of a subgraph alone.
                if ":" in (config["configurable"].get("checkpoint_ns") or ""):
                    thread.agent.end()
                self._close(thread)

    def release(self, thread: Thread) -> None:
        """Let another process take the next run."""
        with thread.lock:
            self._close(thread)

    def end(self, thread_id: str) -> None:
        config = {"configurable": {"thread_id": thread_id}}
        with self._lock:
            inner = [each for name, each in self._threads.items() if name.startswith(f"{thread_id}/")]
        for each in inner:
            self.release(each)
        with (thread := self.of(config)).lock, suppress(UnknownAgent):
            self._open(thread, config, MISSING).end("thread_deleted")
            self._close(thread)

    def _open(self, thread: Thread, config: Any, initial: Any, first: Details | None = None) -> Agent:
        if thread.agent is None:
            tags = self._tags(config) if callable(self._tags) else self._tags
            root = self._threads.get(str(config["configurable"]["thread_id"]))
            if first and root is not None and (parent := root.agent) is not None:
                first = replace(first, parents=[parent])
            thread.agent = adapter.open_agent(
                self._log,
                thread.agent_id,
                initial,
                first,
                type=self._type,
                tags=tags,
                secrets=self._secrets,
                exclusive=self._leases.of(config),
            )
            thread.last = next((name for _, name in self._logged(thread)), "")
        return thread.agent

    def _logged(self, thread: Thread) -> Iterator[tuple[int, str]]:
        """The versions that are of a checkpoint, newest first, as far as the journal still has them."""
        assert thread.agent is not None
        for version, ext in islice(adapter.recent_extensions(thread.agent), SEARCHED_VERSIONS_MAX):
            if name := ext.get(CHECKPOINT):
                yield version, name

    def _close(self, thread: Thread) -> None:
        agent, thread.agent, thread.last = thread.agent, None, ""
        if agent is not None:
            agent.close()
