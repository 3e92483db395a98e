"""What changed a value, and why."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from statelog_history.queries.describe import attribution
from statelog_history.reader import PAGE_BYTES, Reader
from statelog_schemas.api.reading import AnnotatedField, BlameAnswer
from statelog_schemas.api.records import AttributionJson
from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import BrokenChain, InvalidInput
from statelog_schemas.record import Record
from statelog_schemas.state import jsontext, pointer, type_tags
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor, Op, apply_ops, invert
from statelog_schemas.state.pointer import MISSING, Tokens


class ValueChange(NamedTuple):
    """`old` and `new` are logged values, or MISSING."""

    record: Record
    # Where the value lay after this record, and before it. The latter is None for a new list item.
    path: str
    earlier_path: str | None
    old: Json
    new: Json


def changes(reader: Reader, agent_id: str, path: str, version: int) -> Iterator[ValueChange]:
    """The changes to the value that lies at `path` in a version, newest first.

    An item of a list is followed as the list shifts, back to the record that added it.
    """
    tokens = pointer.parse(path)
    head, records = reader.walk_back(agent_id, version)
    trail = _Trail(head.state, tokens)
    for record in records:
        check_cancelled()
        after, new = trail.tokens, trail.value
        trail.step_back(record)
        old = trail.value
        if old is not new and not jsontext.same(old, new):
            yield ValueChange(
                record, pointer.join(after), None if trail.ended else pointer.join(trail.tokens), old, new
            )
        if trail.ended:
            return


class Sighting(NamedTuple):
    """Where a value lay after a record, and what it was. That is MISSING once its list has lost it."""

    record: Record
    path: Tokens
    value: Json


def follow_back(reader: Reader, agent_id: str, tokens: Tokens, version: int) -> Iterator[Sighting]:
    """The value that changes() follows, at a version and at each one before it."""
    head, records = reader.walk_back(agent_id, version)
    trail = _Trail(head.state, tokens)
    for record in records:
        check_cancelled()
        yield Sighting(record, trail.tokens, trail.value)
        trail.step_back(record)
        if trail.ended:
            return


def follow_on(reader: Reader, agent_id: str, tokens: Tokens, version: int, last: int) -> Iterator[Sighting]:
    """The same value at each later version up to `last`, or up to the one that takes it from its list."""
    if last <= version:
        return
    walk = reader.walk(agent_id, version, last)
    trail = _Trail(next(walk)[1].state, tokens)
    for record, _ in walk:
        trail.step_on(record)
        yield Sighting(record, trail.tokens, trail.value)
        if trail.ended:
            return


def page(reader: Reader, agent_id: str, path: str, version: int, limit: int) -> BlameAnswer:
    """As many of changes() as make a fair response. The values are already written as JSON, for orjson."""
    answer: BlameAnswer = {"agent_id": agent_id, "version": version, "changes": [], "next": None}
    size = 0
    for change in changes(reader, agent_id, path, version):
        entry: Any = {**attribution(change.record), "path": change.path}
        for name in ("old", "new"):
            if (value := getattr(change, name)) is not MISSING:
                entry[name] = orjson.Fragment(text := orjson.dumps(value))
                size += len(text)
        answer["changes"].append(entry)
        if len(answer["changes"]) == limit or size > PAGE_BYTES:
            if change.earlier_path is not None and change.record.version > reader.span(agent_id).first:
                answer["next"] = {"version": change.record.version - 1, "path": change.earlier_path}
            break
    return answer


class _Trail:
    """Follows one value through records. Of a state that is an object, only its top key is kept current.

    The state is edited in place, so a step costs the size of its ops. A value that was handed out stays as
    it is, because a record that edits inside it does so through a new editor, which copies first.
    """

    def __init__(self, state: Json, tokens: Tokens) -> None:
        self.tokens = tokens
        self.ended = False
        self._editor = Editor(state)
        self._handed_out = False

    @property
    def state(self) -> Json:
        return self._editor.state

    @property
    def value(self) -> Json:
        return MISSING if self.ended else pointer.lookup(self.state, self.tokens)

    def step_back(self, record: Record) -> None:
        self.ended, self._handed_out = record.version == 0, True
        try:
            for op in invert(record.ops):
                if not self.ended:
                    self._apply(op)
        except InvalidInput as error:
            raise BrokenChain(
                f"Version {record.version} of agent {record.agent_id!r} cannot be undone. {error}",
                agent_id=record.agent_id,
                version=record.version,
                problem="op",
            ) from None

    def step_on(self, record: Record) -> None:
        """The record must be known to apply."""
        self._handed_out = True
        for op in record.ops:
            if not self.ended:
                self._apply(op)

    def _apply(self, op: Op) -> None:
        target, tokens = pointer.parse(op.path), self.tokens
        if not target and op.op == "replace":
            self._editor = Editor(jsontext.loads(op.new))
            return
        if target and tokens and target[0] != tokens[0] and type(self.state) is dict:
            return
        if self._handed_out and target[: len(tokens)] == tokens:
            self._editor, self._handed_out = Editor(self.state), False
        depth = len(target) - 1
        if op.op in ("add", "remove") and 0 <= depth < len(tokens) and target[:depth] == tokens[:depth]:
            self._shift(op, depth, pointer.index(target[depth]))
        self._editor.apply(op)

    def _shift(self, op: Op, depth: int, edited: int | None) -> None:
        tokens = self.tokens
        items, place = pointer.lookup(self.state, tokens[:depth]), pointer.index(tokens[depth])
        # A place past the end of the list holds no item to follow yet.
        if type(items) is not list or place is None or edited is None or not edited <= place < len(items):
            return
        if op.op == "remove" and edited == place:
            self.ended = True
        else:
            self.tokens = (*tokens[:depth], str(place + (1 if op.op == "add" else -1)), *tokens[depth + 1 :])


@dataclass(slots=True)
class _Mark:
    """The last change at or below one value. Children appear only once one of them has changed."""

    last: AttributionJson | None
    children: Any = None


def annotate(reader: Reader, agent_id: str, version: int, depth: int | None = None) -> list[AnnotatedField]:
    """Each field of the state at a version, down to a depth, with the last change to it.

    `change` is None for a field that has not changed since a retention cut.
    """
    root, state = _Mark(None), MISSING
    for record, head in reader.walk(agent_id, min(reader.span(agent_id).first, version), version):
        last = attribution(record)
        if record.version == 0:
            root.last = last
        else:
            if state is MISSING:
                state = apply_ops(head.state, invert(record.ops))
            editor = Editor(state)
            for op in record.ops:
                _mark(root, editor.state, op, last)
                if op is not record.ops[-1]:
                    editor.apply(op)
        state = head.state
    return list(_fields(root, state, "", depth))


def _open(mark: _Mark, value: Json) -> Any:
    if mark.children is None:
        marks = (_Mark(mark.last) for _ in value)
        mark.children = dict(zip(value, marks, strict=True)) if type(value) is dict else list(marks)
    return mark.children


def _mark(mark: _Mark, value: Json, op: Op, last: AttributionJson) -> None:
    """Note an op that is about to be applied to `value`."""
    if op.op == "replace" and op.old == op.new:
        return
    tokens = pointer.parse(op.path)
    for number, token in enumerate(tokens, 1):
        children = _open(mark, value)
        mark.last = last
        key: Any = token if type(value) is dict else int(token)
        if number == len(tokens) and op.op == "remove":
            del children[key]
            return
        if number == len(tokens) and op.op == "add":
            if type(value) is dict:
                children[key] = _Mark(last)
            else:
                children.insert(key, _Mark(last))
            return
        mark, value = children[key], value[key]
    _replace(mark, value, jsontext.loads(op.new) if op.op == "replace" else MISSING, last)


def _replace(mark: _Mark, old: Json, new: Json, last: AttributionJson) -> None:
    """Parts that a replacement leaves as they were keep their marks."""
    if jsontext.same(old, new):
        return
    if type(old) in (dict, list) and type(new) in (dict, list):
        earlier = {str(key): (_open(mark, old)[key], item) for key, item in _items(old)}
        marks = {}
        for key, item in _items(new):
            marks[key], before = earlier.get(str(key)) or (_Mark(last), item)
            _replace(marks[key], before, item, last)
        mark.children = marks if type(new) is dict else list(marks.values())
    else:
        mark.children = None
    mark.last = last


def _items(container: Json) -> Any:
    return container.items() if type(container) is dict else enumerate(container)


def _fields(mark: _Mark, value: Json, path: str, depth: int | None) -> Iterator[AnnotatedField]:
    if (
        depth == 0
        or type(value) not in (dict, list)
        or not value
        or type_tags.tag_of(value) in type_tags.SCALAR_TAGS
    ):
        yield {"path": path, "value": value, "change": mark.last}
        return
    children = _open(mark, value)
    for key, item in _items(value):
        yield from _fields(children[key], item, f"{path}/{pointer.escape(str(key))}", depth and depth - 1)
