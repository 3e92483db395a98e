"""An agent's records, one after the other, to the steps of its conversation."""

from dataclasses import replace

from statelog_schemas.record import Record
from statelog_schemas.record.calls import StoredCall, calls_of
from statelog_schemas.record.marks import UNLOGGED, RunMark, run_of
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.diff import changed_spans, diff_ops
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor, Op
from statelog_schemas.state.pointer import MISSING, Tokens
from statelog_server.conversation.content import Content, paragraphs, same_text
from statelog_server.conversation.dialogue import Dialogue, Placement, said_by
from statelog_server.conversation.items import FieldChange, StoryStep
from statelog_server.conversation.message_list import holds_messages, messages_path
from statelog_server.conversation.utterances import Utterance, utterance_of
from statelog_server.ingest.importing.entries import CallResult

# Of the messages that leave the state at once, how many are quoted.
QUOTED_REMOVALS_MAX = 20

_GOING_BACK = ("rollback", "undo", "redo")
_NOTED = ("crash", "checkpoint", "fork", "migrate", "erase")


class Storyline:
    """Call add() with each record in order. `before` is the state before the first, if it is known.

    Without it, all that the first record's state holds is new.
    """

    def __init__(self, before: Json = MISSING) -> None:
        self.steps: list[StoryStep] = []
        self._dialogue = Dialogue()
        self._state = before
        self._path = None if before is MISSING else messages_path(before)
        # One for each message of the state. Those that came before the first record have none.
        self._placements: list[Placement | None] = [None] * len(_messages(before, self._path))
        self._run_status: dict[str, str] = {}
        self._calls: list[StoredCall] = []
        self._has_grown = self._was_streamed = False

    @property
    def has_messages(self) -> bool:
        if holds_messages(self._state):
            return True
        items = (item for step in self.steps for item in step.items if item.role in ("user", "assistant"))
        return any(item.content or item.output for item in items)

    def add(self, record: Record, state: Json) -> None:
        run = run_of(record.ext)
        step = self._dialogue.step = StoryStep.of(record, run.id if run else "")
        self._calls, self._has_grown = calls_of(record), False
        if run and run.status == "running":
            self._mark_run(run)
        for call in self._calls:
            if call.kind == "directive":
                self._dialogue.hear(call)
        self._note(record)

        path = messages_path(state)
        if path is None and _is_list(state, self._path):
            path = self._path
        before, after = _messages(self._state, self._path), _messages(state, path)
        ops = self._other_ops(record, state, path)
        if before is not after:
            ops += self._follow(before, after, pointer.join(path or self._path or ()))
        step.changes = [*map(FieldChange.of, ops)]
        self._state, self._path = state, path

        for call in self._calls:
            if call.kind != "directive":
                self._dialogue.hear(call)
        if run and run.status not in (None, "running"):
            self._mark_run(run)
        self._keep(step)

    def _keep(self, step: StoryStep) -> None:
        """A step that only streams text is joined to the one before it."""
        grown = [change.path for change in step.changes if _is_growth(change)]
        is_streamed = not (step.items or step.sources) and (
            self._has_grown or (bool(grown) and len(grown) == len(step.changes))
        )
        last = self.steps[-1] if self.steps else None
        if last and is_streamed:
            earlier = {change.path: change for change in last.changes}
            if self._has_grown or self._was_streamed or grown[0] in earlier:
                last.last_version, self._was_streamed = step.version, True
                for change in step.changes:
                    if change.path not in earlier or not _absorb(earlier[change.path], change):
                        last.changes.append(change)
                return
        if step.items or step.changes or step.sources:
            self.steps.append(step)
            self._was_streamed = is_streamed

    def _mark_run(self, run: RunMark) -> None:
        was, status = self._run_status.get(run.id), str(run.status)
        self._run_status[run.id] = status
        if status not in ("running", "waiting"):
            self._dialogue.end_run()
        if status != was:
            said = status if status != "running" else "resumed" if was else "started"
            self._dialogue.add("run", id=run.id, status=said, error=str(run.error or ""))

    def _note(self, record: Record) -> None:
        if record.kind in _GOING_BACK:
            own = (each.version for each in record.parents if each.agent_id == record.agent_id)
            to_version = next(own, None) if record.kind == "rollback" else None
            self._dialogue.add("rollback", name=record.kind, to_version=to_version)
        elif record.kind in _NOTED:
            error = record.cause.error if record.cause and not self._calls else ""
            self._dialogue.add("note", name=record.kind, pieces=[Content(record.intent)], error=error)
        if reason := record.ext.get(UNLOGGED):
            self._dialogue.add("note", name="unlogged", error=reason)

    def _other_ops(self, record: Record, state: Json, path: Tokens | None) -> list[Op]:
        """The changes outside the messages."""
        if self._state is MISSING:
            rest = _without(state, path)
            if rest is None and path is not None:
                return []
            return diff_ops({}, rest) if type(rest) is dict else [Op("add", "", "", jsontext.dumps(rest))]
        if path is self._path is None:
            return list(record.ops)
        inside = pointer.join(path or ()) + "/"
        if path == self._path and not any(inside.startswith(op.path + "/") for op in record.ops):
            return [op for op in record.ops if not op.path.startswith(inside)]
        was_at, is_at = (path if self._path is None else self._path), (self._path if path is None else path)
        return diff_ops(_without(self._state, was_at), _without(state, is_at))

    def _follow(self, before: list[Json], after: list[Json], path: str) -> list[Op]:
        """Tell the dialogue how the messages have changed. Returns the changes to values that are none."""
        others: list[Op] = []
        removed: list[Utterance] = []
        added: list[tuple[int, Utterance]] = []
        placements: list[Placement | None] = []
        kept = 0
        for old_start, old_end, new_start, new_end in changed_spans(before, after):
            placements += self._placements[kept:old_start]
            kept = old_end
            olds = {at: utterance_of(before[at]) for at in range(old_start, old_end)}
            for at in range(new_start, new_end):
                new, was_at = utterance_of(after[at]), at - new_start + old_start
                old = olds.get(was_at)
                placements.append(None)
                if new is None and was_at in olds and old is None:
                    del olds[was_at]
                    others += diff_ops(before[was_at], after[at], f"{path}/{at}")
                elif new is None:
                    others.append(Op("add", f"{path}/{at}", "", jsontext.dumps(after[at])))
                elif old and self._is_revision(old, new, old_end - old_start == new_end - new_start):
                    del olds[was_at]
                    is_last = was_at == len(before) - 1
                    placements[at] = self._revise(self._placements[was_at], old, new, is_last)
                else:
                    added.append((at, new))
            removed += filter(None, olds.values())
            lost = (at for at, old in olds.items() if old is None)
            others += (Op("remove", f"{path}/{at}", jsontext.dumps(before[at]), "") for at in lost)
        self._placements = placements + self._placements[kept:]
        if removed:
            quoted = (f"{each.role or 'message'}: {each.spelled()}" for each in removed[:QUOTED_REMOVALS_MAX])
            self._dialogue.add("removal", count=len(removed), old=paragraphs(*quoted))
        for at, said in added:
            self._placements[at] = self._dialogue.say(self._as_result(said) if len(added) == 1 else said)
        return others

    def _is_revision(self, old: Utterance, new: Utterance, same_count: bool) -> bool:
        """Whether `new` is the same message as `old`, whose place it has taken."""
        if old.role != new.role:
            return False
        if old.spelled() == new.spelled() and _call_ids(old) == _call_ids(new) and old.id == new.id:
            return True
        if (old.id and new.id and old.id != new.id) or not _call_ids(old) <= _call_ids(new):
            return False
        if new.role == "assistant" and _has_grown(old, new):
            return True
        spoken = (said_by(call).text for call in self._calls if call.kind in ("user_input", "llm_call"))
        is_said_now = any(text and same_text(text, new.content.text) for text in spoken)
        return (same_count or bool(old.id)) and not is_said_now

    def _revise(
        self, placement: Placement | None, old: Utterance, new: Utterance, is_last: bool
    ) -> Placement | None:
        if old.spelled() == new.spelled() and old.content.attachments == new.content.attachments:
            return placement
        if is_last and new.role in ("assistant", "") and _has_grown(old, new):
            self._has_grown, placement = True, placement or Placement()
            self._dialogue.grow(placement, new)
            return placement
        self._dialogue.add("edit", role=new.role, old=old.spelled(), pieces=[Content(new.spelled())])
        # What is streamed into it from now on must not change what it is shown to have said at first.
        return None

    def _as_result(self, said: Utterance) -> Utterance:
        """Agents without function calling give a model a tool's result in the name of the user."""
        match [call for call in self._calls if call.kind in ("tool_call", "user_input")]:
            case [call] if call.kind == "tool_call" and call.stage == "ended":
                if (
                    said.role == "user"
                    and said.content.text
                    and not (said.results or said.content.attachments)
                ):
                    result = CallResult(id=call.id, name=call.name, output=said.content.text)
                    return replace(said, content=Content(), results=[result])
        return said


def _is_list(state: Json, path: Tokens | None) -> bool:
    return path is not None and state is not MISSING and type(pointer.lookup(state, path)) is list


def _messages(state: Json, path: Tokens | None) -> list[Json]:
    found: list[Json] = pointer.lookup(state, path or ()) if _is_list(state, path) else []
    return found


def _without(state: Json, path: Tokens | None) -> Json:
    if path is None or not _is_list(state, path):
        return state
    editor = Editor(state)
    editor.put(path, MISSING if path else None)
    return editor.state


def _call_ids(said: Utterance) -> set[str]:
    return {each.id for each in said.requests if each.id} | {each.id for each in said.results if each.id}


def _has_grown(old: Utterance, new: Utterance) -> bool:
    """A tool's arguments are streamed as JSON text, which is read as a string until it is whole."""
    was, now = old.content, new.content
    asked = zip(old.requests, new.requests, strict=False)
    return (
        now.text.startswith(was.text)
        and now.reasoning.startswith(was.reasoning)
        and now.attachments[: len(was.attachments)] == was.attachments
        and len(new.requests) >= len(old.requests)
        and all(one.input == other.input or not one.input or type(one.input) is str for one, other in asked)
        and old.results == new.results
    )


def _is_growth(change: FieldChange) -> bool:
    is_text = type(change.old) is type(change.new) is str
    return change.op == "append" or (is_text and change.new.startswith(change.old))


def _absorb(earlier: FieldChange, later: FieldChange) -> bool:
    """Make one change of two to the same path, if that can be done."""
    if later.op == "append" and type(earlier.new) is str:
        earlier.new += later.new
    elif later.op == "replace" and earlier.op in ("add", "replace"):
        earlier.new = later.new
    else:
        return False
    return True
