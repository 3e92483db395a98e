"""What LoggedSaver makes of the checkpoints that it saves: the records of a run, or of an edit."""

from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import Checkpoint
from langgraph.types import Command

from statelog.adapter import HeldLease
from statelog.integrations.langgraph import channels, loops
from statelog.integrations.langgraph.steps import INPUT, NodeProgress, intent_of
from statelog.integrations.langgraph.threads import Thread, Threads
from statelog.options import Exclusive


class CheckpointLog:
    """For the checkpoints of one loop, or without a loop for a single one."""

    def __init__(
        self,
        threads: Threads,
        config: Any,
        specs: channels.Specs | None,
        loop: Any,
        exclusive: Exclusive | HeldLease,
    ) -> None:
        where = config["configurable"]
        self.specs, self._threads, self._is_run = specs, threads, loop is not None
        self._place = where["thread_id"], where.get("checkpoint_ns") or ""
        self.lease = exclusive if isinstance(exclusive, HeldLease) else None
        given = loop.input if loop else None
        resumes = given is None or isinstance(given, Command) or bool(where.get("__pregel_resuming"))
        self._thread: Thread = threads.begin(
            config,
            *self._place,
            resumes=resumes,
            is_run=self._is_run,
            exclusive=not self._place[1] and exclusive,
        )
        self.run = self._thread.run
        self._progress: NodeProgress | None = None
        self._has_base = False
        if self._is_run and resumes and self._thread.is_root:
            with self.run.harmless():
                self._thread.note_answers(given)

    def is_for(self, threads: Threads, config: Any) -> bool:
        """False if another LoggedSaver follows the loop, or if the checkpointer writes to another thread."""
        return threads is self._threads and str(config["configurable"]["thread_id"]) == str(self._place[0])

    def needs_parent(self, config: Any, metadata: Any) -> bool:
        """The checkpoint for a new input has the state of its parent."""
        has_parent = bool(config["configurable"].get("checkpoint_id"))
        return has_parent and not self._has_base and metadata.get("source") != "input"

    def start_from(self, parent: Checkpoint, values: Mapping[str, Any]) -> None:
        self._thread.start_from(parent["id"], values)
        self._progress, self._has_base = NodeProgress.of(parent), True

    def log(self, config: Any, checkpoint: Checkpoint, metadata: Any, values: dict[str, Any]) -> None:
        thread, run, source = self._thread, self.run, metadata.get("source", "")
        if self.specs is None and (names := channels.lacking(checkpoint, metadata)):
            values = dict.fromkeys(names, channels.NOT_LOGGED) | values
            run.lacks(f"The checkpointer cannot see the value of {', '.join(names)}. Use logged(graph, log).")
        progress = NodeProgress.of(checkpoint)
        intent, self._progress = intent_of(source, self._progress, progress), progress
        if source == "input" and not self._has_base:
            self._has_base = True
            thread.start_from(parent := config["configurable"].get("checkpoint_id") or "", values)
            if parent:  # It has no news, and the next checkpoint will have the input.
                return
        news, self._has_base = thread.advance(values), True
        if intent != INPUT:
            thread.calls.note(run, news, asks="begun" if self._is_run else "echo")
        elif thread.is_root:
            thread.calls.note_input(run, news)
        is_last = self._is_run and source == "loop" and not channels.has_next(checkpoint)
        thread.write(intent, checkpoint["id"], "succeeded" if is_last else None)

    def finish(self, error: BaseException | None) -> None:
        if self._is_run:
            self._thread.finish(error, error.nodes if isinstance(error, loops.Breakpoint) else ())
            self._threads.forget(*self._place, self._thread)
        else:
            self.run.leave()
