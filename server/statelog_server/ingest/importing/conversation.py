"""One agent's entries to its changes: it pairs calls with their results, and tells where runs start and end.

A file that has grown must make the records that it made before, and then more. But two things can be known
only from what comes next: that a reply has no further piece, and that a run is over. So they are held back,
and where the file ends they are written as they stand. That is a "cut". Its records say after how many
entries it was made, and a later import makes the same cut again before it goes on.
"""

import json
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from statelog_schemas.limits import STATE_BYTES_MAX
from statelog_schemas.record.cause import TOKEN_COUNTS, Call, Usage
from statelog_schemas.record.marks import Family, RunMark, RunStatus
from statelog_schemas.record.model import Ref
from statelog_schemas.state.pointer import MISSING
from statelog_server.ingest.changes import JsonChange
from statelog_server.ingest.importing.entries import CallResult, ModelReply, SourceEntry

# In the `ext` of a cut's records: how many entries came before it.
CUT = "statelog.import_cut"
# In the `ext` of version 0. It keeps that record from being one that release 0.1 made.
EDITION = "statelog.import_edition"
# As the version of a parent: whichever is its latest.
LATEST = -1
# Past this, the older half of the messages leaves the state. They stay in its history.
MESSAGES_BYTES_MAX = STATE_BYTES_MAX * 3 // 4

_OVER = ("succeeded", "failed", "stopped")


@dataclass
class _OpenCall:
    call: Call
    time_us: int | None
    # How many replies there had been when it was made.
    turn: int
    is_logged: bool


class Conversation:
    """add() each entry in order, and then cut(). Changes go to `emit`."""

    def __init__(
        self,
        agent_id: str,
        agent_type: str,
        emit: Callable[[JsonChange], None],
        cuts: Collection[int],
        initial: Any,
        parent: Ref | None = None,
        family: Family | None = None,
    ) -> None:
        self.agent_id, self.family = agent_id, family or Family(agent_id)
        self.run_id = ""
        # For entries before the first that has a time. They are marked as having none all the same.
        self.earliest_us = 0
        self._type, self._emit, self._initial, self._parent = agent_type, emit, initial, parent
        self._cuts, self._entries, self._cutting, self._started = cuts, 0, False, False
        self._time_us: int | None = None
        self._message_sizes: deque[int] = deque()
        self._messages_bytes = 0

        self._run_ids: set[str] = set()
        self._status: RunStatus | None = None
        self._outcome: tuple[RunStatus, str] | None = None
        # The run's end was inferred, so more work takes it up again.
        self._may_go_on = False

        self._held: list[SourceEntry] = []
        self._held_piece_of = ""
        self._counted: dict[str, Call] = {}
        self._system_parts: list[str] = []
        self._system = ""
        self._open: dict[str, deque[_OpenCall]] = {}
        self._unlogged: list[_OpenCall] = []
        self._ended: dict[str, Call] = {}
        self._keys = self._turn = self._awaited = 0
        self._latest: Call | None = None
        self._latest_reply: Call | None = None

    def add(self, entry: SourceEntry) -> None:
        self._advance()
        if self._parent and not self._started:
            # This cannot wait, for the parent's latest version is the one that made the child.
            self._time_us = entry.time_us
            self._start()
        piece_of = entry.reply.piece_of if entry.reply else ""
        is_boundary = entry.prompt is not None or entry.starts_run or entry.status
        if is_boundary or (entry.reply and piece_of != self._held_piece_of):
            self._release()
        if piece_of or self._held:
            self._held.append(entry)
            self._held_piece_of = piece_of or self._held_piece_of
        else:
            self._write(entry, entry.reply)

    def spawning(self) -> Ref:
        """Write what is held back, so that a child's first record can name the call that made it."""
        self._advance()
        self._release()
        return Ref(self.agent_id, LATEST)

    def cut(self) -> None:
        """Write all that is held back, as if nothing more were to come."""
        self._cutting = True
        self._release()
        self._settle()
        self._cutting = False

    def _advance(self) -> None:
        if self._entries in self._cuts:
            self.cut()
        self._entries += 1

    def _release(self) -> None:
        held, self._held, self._held_piece_of = self._held, [], ""
        pieces = [entry.reply for entry in held if entry.reply]
        for place, entry in enumerate(held):
            self._write(entry, None if place else _joined(pieces))

    def _write(self, entry: SourceEntry, reply: ModelReply | None) -> None:
        """The entry's record. `reply` is the whole reply, given with the first of its pieces."""
        if entry.state is not MISSING:
            self._message_sizes.clear()
            self._messages_bytes = 0
        patch = [*entry.patch, *self._appended(entry.message)]
        status = self._enter_run(entry, bool(patch))
        if entry.system:
            self._system_parts.append(entry.system)
        calls = [] if entry.prompt is None else [Call("user_input", input=entry.prompt)]
        calls += self._reply_calls(reply) if reply else []
        calls += entry.whole
        calls += self._begun(entry)
        for result in entry.results:
            calls += self._finished(result, entry.time_us)
        if entry.outcome or (entry.is_work and not (reply and reply.is_total)):
            self._outcome = self._expected(entry)
        if calls:
            self._latest = calls[-1]
        elif entry.follows_call and self._latest and self._latest.kind == "tool_call":
            calls = [replace(self._latest, stage="echo", output=None, usage=None)]

        in_run = bool(status) or self._status in ("running", "waiting")
        if entry.status and (in_run or self._may_go_on):
            status, in_run, self._may_go_on, self._outcome = entry.status, True, False, None
        if not (calls or patch or status or entry.state is not MISSING or entry.ends_agent):
            return
        self._time_us, self._status = entry.time_us, status or self._status
        in_run = in_run or bool(calls and self.run_id)
        run = RunMark(self.run_id, status, entry.error if entry.status else None) if in_run else None
        change = JsonChange(
            agent_id=self.agent_id, intent=entry.intent, state=entry.state, patch=patch, cause=calls or None
        )
        self._record(change, run, entry.ends_agent)

    def _fields(self) -> dict[str, Any]:
        ext = {CUT: str(self._entries)} if self._cutting else {}
        if self._time_us is None:
            return {"time_us": self.earliest_us, "time_unknown": True, "ext": ext}
        return {"time_us": self._time_us, "ext": ext}

    def _start(self) -> None:
        self._started, fields = True, self._fields()
        fields |= {"family": self.family, "parents": [self._parent] if self._parent else []}
        fields["ext"][EDITION] = "2"
        self._emit(
            JsonChange(agent_id=self.agent_id, agent_type=self._type, state=self._initial, fields=fields)
        )

    def _record(self, change: JsonChange, run: RunMark | None, ends_agent: bool = False) -> None:
        if not self._started:
            self._start()
        if ends_agent or (self.family.depth and run and run.status in _OVER):
            change.kind = "end"
        change.fields = {**self._fields(), "run": run}
        self._emit(change)

    def _appended(self, message: Any) -> list[dict[str, Any]]:
        if message is MISSING:
            return []
        try:
            size = len(json.dumps(message, ensure_ascii=False).encode(errors="replace"))
        except RecursionError:
            size = 0
        patch: list[dict[str, Any]] = []
        # A message that no state can hold is refused later, and must not drive the others out.
        if size < STATE_BYTES_MAX:
            if self._messages_bytes + size > MESSAGES_BYTES_MAX:
                while self._message_sizes and self._messages_bytes + size > MESSAGES_BYTES_MAX // 2:
                    self._messages_bytes -= self._message_sizes.popleft()
                    patch.append({"op": "remove", "path": "/messages/0"})
            self._message_sizes.append(size)
            self._messages_bytes += size
        return [*patch, {"op": "add", "path": "/messages/-", "value": message}]

    # Runs

    def _enter_run(self, entry: SourceEntry, changes_state: bool) -> RunStatus | None:
        """Start or resume a run if the entry calls for it, and return "running" if so."""
        is_over = self._status in _OVER
        goes_on = bool(entry.requests or entry.whole or (entry.reply and not entry.reply.is_total))
        asked = entry.prompt is not None or entry.starts_run
        if asked or (entry.is_work and not self.run_id) or (goes_on and is_over and not self._may_go_on):
            self._settle(otherwise="stopped")
            run_id = entry.run_id
            if not run_id or run_id in self._run_ids:
                run_id = f"{run_id or 'run'}-{len(self._run_ids) + 1}"
            self._run_ids.add(run_id)
            self.run_id, self._outcome, self._may_go_on = run_id, None, False
            return "running"
        if (self._may_go_on and (goes_on or entry.results)) or (
            self._status == "waiting" and (entry.reply or entry.outcome == "running")
        ):
            self._may_go_on = False
            return "running"
        if changes_state and not (entry.is_work or entry.status or entry.outcome):
            # This may come long after the answer, and must not make the run seem that long.
            self._settle()
        return None

    def _expected(self, entry: SourceEntry) -> tuple[RunStatus, str] | None:
        """How the run ends if this entry is its last. None means that it has not ended."""
        reply = entry.reply
        if entry.outcome:
            return None if entry.outcome == "running" else (entry.outcome, entry.error)
        if reply and reply.error:
            return "failed", reply.error
        if not reply or self._awaited:
            return None
        return ("succeeded", "") if reply.output is not None or not reply.piece_of else self._outcome

    def _settle(self, otherwise: RunStatus | None = None) -> None:
        """End the run as its last entry suggests, or else with the status `otherwise`."""
        unlogged, self._unlogged = [each for each in self._unlogged if not each.is_logged], []
        for each in unlogged:
            each.is_logged = True
        status, error = self._outcome or (otherwise, "")
        if self._status == status == "waiting":
            status = otherwise
        elif self._status not in ("running", "waiting"):
            status = None
        elif status == "waiting":
            status = otherwise or status
        if status or unlogged:
            self._status, self._may_go_on = status or self._status, bool(status)
            calls = [each.call for each in unlogged] or None
            change = JsonChange(agent_id=self.agent_id, intent=f"run {status or 'goes on'}", cause=calls)
            self._record(change, RunMark(self.run_id, status, error))

    # Calls

    def _new_key(self) -> str:
        self._keys += 1
        return str(self._keys)

    def _reply_calls(self, reply: ModelReply) -> list[Call]:
        call = Call("llm_call", reply.model, reply.id, None, reply.error, reply.output, reply.usage)
        latest = self._latest_reply
        if reply.is_total and latest and latest.usage is None:
            self._latest_reply = replace(call, stage="ended", key=latest.key)
            return [self._latest_reply]
        if reply.is_total:
            return [call]
        if earlier := self._counted.get(reply.piece_of):
            return self._rest_of_reply(reply.piece_of, earlier, call)
        system, self._system_parts = "\n\n".join(self._system_parts), []
        if system and system != self._system:
            call, self._system = replace(call, input={"system": system}), system
        self._turn, self._awaited, self._outcome = self._turn + 1, 0, None
        self._latest_reply = call = replace(call, key=self._new_key())
        if reply.piece_of:
            self._counted[reply.piece_of] = call
        return [call]

    def _rest_of_reply(self, piece_of: str, earlier: Call, rest: Call) -> list[Call]:
        """Pieces that came after a cut. They fill in what the call lacked, but cannot change a figure."""
        before, now = earlier.usage or Usage(), rest.usage or Usage()
        more = {
            name: getattr(now, name) - getattr(before, name)
            for name in TOKEN_COUNTS
            if getattr(before, name) is not None and (getattr(now, name) or 0) > getattr(before, name)
        }
        self._counted[piece_of] = replace(earlier, usage=rest.usage or earlier.usage)
        calls = [replace(rest, stage="ended", key=earlier.key)]
        if more:
            calls.append(
                Call("llm_call", earlier.name, earlier.id, usage=Usage(**more, provider=now.provider))
            )
        if before.input_tokens is not None:
            calls[0] = replace(calls[0], usage=None)
        return calls

    def _begun(self, entry: SourceEntry) -> list[Call]:
        calls = []
        for request in entry.requests:
            call = Call(
                request.kind, request.name, request.id, request.input, stage="begun", key=self._new_key()
            )
            opened = _OpenCall(call, entry.time_us, self._turn, not request.may_hand_over)
            queue = self._open.setdefault(request.id or f" {request.name}", deque())
            # Some models give every call one id. A result then answers a call of the latest reply.
            if queue and queue[0].turn < self._turn:
                queue.clear()
            queue.append(opened)
            self._awaited += 1
            if opened.is_logged:
                calls.append(call)
            else:
                self._unlogged.append(opened)
        return calls

    def _answered(self, result: CallResult) -> _OpenCall | None:
        key = result.id if result.id in self._open else f" {result.name}"
        if key not in self._open and not result.id:
            # With no id to go by, results come in the order of the latest reply's calls.
            key = ""
            for other in reversed(self._open):
                if self._open[other][0].turn < self._turn:
                    break
                key = other if result.name in ("", self._open[other][0].call.name) else key
        if key not in self._open:
            return None
        opened = self._open[key].popleft()
        if not self._open[key]:
            del self._open[key]
        if opened.turn == self._turn:
            self._awaited -= 1
        return opened

    def _finished(self, result: CallResult, time_us: int | None) -> list[Call]:
        output = None if result.error else result.output
        if (opened := self._answered(result)) is None:
            if result.id in self._ended:
                return [replace(self._ended[result.id], stage="echo")]
            return [Call("tool_call", result.name, result.id, error=result.error, output=output)]
        was_logged, opened.is_logged = opened.is_logged, True
        if result.id:
            self._ended[result.id] = opened.call
        seconds = result.seconds
        if seconds is None and time_us is not None and opened.time_us is not None:
            seconds = (time_us - opened.time_us) / 1e6 or None
        usage = Usage.reported(seconds=seconds)
        ended = replace(
            opened.call,
            stage="ended" if was_logged else "whole",
            output=output,
            error=result.error,
            usage=usage if usage.known() else None,
        )
        if not result.handed_to:
            return [ended]
        handoff = Call("handoff", result.handed_to, result.id)
        return [ended, handoff] if was_logged else [handoff]


def _joined(pieces: list[ModelReply]) -> ModelReply:
    outputs = [piece.output for piece in pieces if piece.output is not None]
    return replace(
        pieces[0],
        output="\n".join(map(str, outputs)) if outputs else None,
        error=next((piece.error for piece in pieces if piece.error), ""),
        usage=next((piece.usage for piece in reversed(pieces) if piece.usage), None),
    )
