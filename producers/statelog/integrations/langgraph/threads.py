"""A thread's agent during one run, and those of its subgraphs. `logged()` and LoggedSaver both write here."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.types import Command

from statelog.adapter import Details, HeldLease, atake_lease, take_lease
from statelog.integrations.langgraph.messages import CallsInMessages
from statelog.integrations.langgraph.steps import NewMessages, logged_state
from statelog.integrations.recording import Guarded, RecordedRun, Recorder, Tags
from statelog.integrations.recording.open_agent import OpenAgent
from statelog.log import Log
from statelog.options import Exclusive, Lease
from statelog_schemas.record.marks import RunStatus, run_of
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

# The key in a record's `ext` for its checkpoint's id.
CHECKPOINT = "checkpoint"
# The key in the `ext` of a rollback's record for the id of its release.
RELEASE = "release"
# The key in `configurable` by which Agent Server, or a parent graph, gives a graph its checkpointer.
CHECKPOINTER = "__pregel_checkpointer"
# The key in a run's `configurable` for its watcher, under `logged()`. LangGraph shows none with this prefix.
WATCHER = "__pregel_statelog"
SEARCHED_VERSIONS_MAX = 1000
_NEEDS_LOGGED = "A checkpointer alone cannot take a graph back. Wrap the graph with logged()."


def agent_id_of(thread_id: object, namespace: str) -> str:
    return "/".join(filter(None, (str(thread_id), namespace)))


def namespaces_around(namespace: str) -> Iterator[str]:
    """The nearest first. A task's second subgraph has the namespace of its first, followed by `|1`."""
    while namespace:
        namespace, _, last = namespace.rpartition("|")
        if not last.isdigit():
            yield namespace


class Thread:
    """One run of a graph or of a subgraph."""

    def __init__(self, run: RecordedRun, calls: CallsInMessages, is_root: bool) -> None:
        self.run, self.calls, self.is_root = run, calls, is_root
        self.state: Json = MISSING
        # The checkpoint that the run starts from, and the latest that is in the log. Ids grow with time.
        self.base = self.last = ""
        self._base_state: Json = MISSING
        run.writer.on_resume = self._meet_log

    def start_from(self, checkpoint_id: str, channels: Mapping[str, Any]) -> None:
        """What the checkpointer holds at the start. The calls in its messages are those of earlier runs."""
        self.state, news = logged_state(channels, MISSING)
        self.base, self._base_state = checkpoint_id, self.state
        self.calls.pass_over(each for new, _ in news for each in new)

    def advance(self, channels: Mapping[str, Any]) -> list[NewMessages]:
        """Take the next state, which write() will log."""
        self.state, news = logged_state(channels, self.state)
        return news

    def write(self, intent: str, checkpoint_id: str, status: RunStatus | None = None) -> None:
        self.run.write(self.state, intent, {CHECKPOINT: checkpoint_id} if checkpoint_id else None, status)
        self.last = checkpoint_id

    def note_answers(self, given: Any) -> None:
        """From the input of a run that goes on."""
        answer = given.resume if isinstance(given, Command) else None
        if answer is None:
            self.run.answer("", True, only_if_asked=True)
        elif isinstance(answer, dict) and answer and all(_is_interrupt_id(each) for each in answer):
            for question_id, each in answer.items():
                self.run.answer(question_id, each)
        else:
            self.run.answer(None, answer)

    def wait(self, interrupts: Sequence[Any], next_nodes: Sequence[str]) -> None:
        """Without interrupts, the graph has come to a breakpoint. Questions go on the outermost graph."""
        with self.run.harmless():
            for each in {each.id: each for each in interrupts}.values() if self.is_root else ():
                self.run.announce("approval", "interrupt", each.id, each.value)
            if self.is_root and not interrupts:
                self.run.announce("approval", "breakpoint", "", {"next": list(next_nodes)})
        self.run.finish("waiting")

    def finish(self, error: BaseException | None, next_nodes: Sequence[str] = ()) -> None:
        """LangGraph also uses exceptions to leave a subgraph, and to stop between two steps."""
        run = self.run
        if error is None:
            run.finish("succeeded")
        elif isinstance(error, GraphInterrupt):
            self.wait(error.args[0] if error.args else (), next_nodes)
        elif isinstance(error, ParentCommand):
            with run.harmless():
                self._hand_over(error.args[0])
            run.finish("succeeded")
        elif isinstance(error, GraphBubbleUp):
            run.finish("stopped", error)
        else:
            run.fail(error)

    def _hand_over(self, command: Any) -> None:
        update = command.update if isinstance(command.update, dict) else {}
        messages = [each for value in update.values() if isinstance(value, list) for each in value]
        results = {each.tool_call_id: each for each in messages if getattr(each, "type", "") == "tool"}
        for call in self.run.open_calls("tool_call"):
            self.calls.ended[call.id or call.name] += 1
            self.run.end(call, getattr(results.get(call.id), "content", None))
        targets = command.goto if isinstance(command.goto, list | tuple) else [command.goto]
        for node in targets if self.run.parent else ():
            assert self.run.parent is not None
            self.run.parent.note("handoff", str(getattr(node, "node", node)))

    def _meet_log(self, target: OpenAgent) -> None:
        """A run that starts from an older checkpoint than the log has come to is a rollback."""
        if not "" < self.base < next((name for _, name in _checkpoints(target)), ""):
            return
        found = next((version for version, name in _checkpoints(target) if name <= self.base), None)
        parents = [] if found is None else [(target.id, found)]
        details = Details(intent="branched", parents=parents, ext={CHECKPOINT: self.base})
        target.write(self._base_state, details, "rollback")


class ThreadTurn(NamedTuple):
    """What a run waits for before it loads its checkpoint. Without an `agent_id` it needs no lease."""

    log: Log
    agent_id: str | None
    terms: Lease | None

    def take(self) -> HeldLease | None:
        return None if self.agent_id is None else take_lease(self.log, self.agent_id, self.terms)

    async def atake(self) -> HeldLease | None:
        return None if self.agent_id is None else await atake_lease(self.log, self.agent_id, self.terms)


class Threads:
    """Begins the runs of threads, and finds each subgraph's parent among those that are under way."""

    def __init__(
        self, log: Log, agent_type: str, tags: Tags | None, secrets: Collection[str], guarded: Guarded = ()
    ) -> None:
        self.recorder = Recorder(log, agent_type, tags, secrets, guarded, _NEEDS_LOGGED)
        self._lock = threading.Lock()
        self._running: dict[str, Thread] = {}

    def begin(
        self,
        config: Any,
        thread_id: object,
        namespace: str,
        *,
        parent: Thread | None = None,
        resumes: bool = False,
        is_run: bool = True,
        is_new: bool = False,
        exclusive: Exclusive | HeldLease = False,
    ) -> Thread:
        agent_id = agent_id_of(thread_id, namespace)
        parent = parent or (self._around(thread_id, namespace) if namespace else None)
        # A namespace with a task's id is used by one call of a subgraph alone.
        is_one_call = ":" in namespace
        run = self.recorder.begin(
            agent_id,
            config,
            parent=parent.run if parent else self.recorder.running(),
            resumes=resumes,
            is_new=is_new,
            ends_agent=is_run and (is_one_call or is_new),
            is_run=is_run,
            exclusive=exclusive,
        )
        if namespace:
            run.guard.own.cannot_roll_back = f"A subgraph goes back only with its thread, {str(thread_id)!r}."
        thread = Thread(run, parent.calls if parent else CallsInMessages(), parent is None)
        if is_run:
            with self._lock:
                self._running[agent_id] = thread
        return thread

    def turn_of(self, where: Mapping[str, Any], exclusive: Exclusive, is_subgraph: bool) -> ThreadTurn:
        """A subgraph runs under its parent's lease."""
        needs_lease = exclusive and not is_subgraph and where.get("thread_id") is not None
        terms = exclusive if isinstance(exclusive, Lease) else None
        return ThreadTurn(self.recorder.log, str(where["thread_id"]) if needs_lease else None, terms)

    def forget(self, thread_id: object, namespace: str, thread: Thread) -> None:
        with self._lock:
            if self._running.get(agent_id := agent_id_of(thread_id, namespace)) is thread:
                del self._running[agent_id]

    def _around(self, thread_id: object, namespace: str) -> Thread | None:
        found = (self._running.get(agent_id_of(thread_id, each)) for each in namespaces_around(namespace))
        return next(filter(None, found), None)


def _checkpoints(target: OpenAgent) -> Iterator[tuple[int, str]]:
    """The versions that are of a checkpoint, newest first, as far as the journal still has them."""
    for version, ext in islice(target.recent_extensions(), SEARCHED_VERSIONS_MAX):
        if name := ext.get(CHECKPOINT):
            yield version, name


def was_cut_short(target: OpenAgent) -> bool:
    """Whether a stop or a rollback is the last thing that happened to the thread."""
    for _, ext in islice(target.recent_extensions(), SEARCHED_VERSIONS_MAX):
        if RELEASE in ext:
            return True
        if mark := run_of(ext):
            return mark.status == "stopped" and str(mark.error).startswith(("Stopped:", "RollbackDue:"))
    return False


def _is_interrupt_id(key: object) -> bool:
    return isinstance(key, str) and len(key) == 32 and all(each in "0123456789abcdef" for each in key)
