"""The places in one record that hold a text. No I/O."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from statelog_history.queries.text_pattern import TextPattern
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Record
from statelog_schemas.record.calls import CALLS, StoredCall, causes_of
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Op

# "removed" is a value as it was taken out of the state. "cause" is a call's kind, name or id. "id" is the
# agent's own id, type or writer, or another agent's id in its parents or its clock.
Part = Literal[
    "state", "removed", "input", "output", "error", "cause", "intent", "tags", "metadata", "id", "alert"
]

# Keys that begin so name a type. One of them wraps a key of the agent's own.
_TYPE_TAG, _KEY_TAG = "$sl:", "$sl:key:"


class TextPlace(NamedTuple):
    """`path` is a JSON Pointer into the `part`, and may be empty."""

    part: Part
    path: str
    excerpt: str
    # Whether an earlier record may have held it just so, as with tags and the state in an anchor.
    repeats: bool = False
    call: StoredCall | None = None


def content_places(
    record: Record, pattern: TextPattern, is_list: Callable[[Record, str], bool]
) -> Iterator[TextPlace]:
    """Where the record puts the text into the state, takes it out, or has it in a call.

    `is_list` says whether a path is a list after the record, since an op's path does not tell a key such
    as "4711" from a place in a list.
    """
    taken_out: list[TextPlace] = []
    written: set[str] = set()
    for op in record.ops:
        old, new = (
            {op.path + at: (excerpt, leaf) for at, excerpt, leaf in leaves(parsed(text), pattern)}
            for text in (op.old, op.new)
        )
        parent, _, key = op.path.rpartition("/")
        named = op.op in ("add", "remove") and _in_key(key.replace("~1", "/").replace("~0", "~"), pattern)
        if named and not (key.isdecimal() and is_list(record, parent)):
            (new if op.op == "add" else old).setdefault(op.path, (named, key))
        if op.path in old and op.path in new and _only_grew(op, pattern):
            new[op.path] = old[op.path]
        yield from (TextPlace("state", path, new[path][0]) for path in new if new[path] != old.get(path))
        taken_out += (TextPlace("removed", path, old[path][0]) for path in old)
        written.update(new)
    yield from (place for place in taken_out if place.path not in written)
    for call in causes_of(record):
        yield from _within("input", parsed(call.input), pattern, call=call)
        yield from _within("output", parsed(call.output), pattern, call=call)
        yield from _within("error", call.error, pattern, call=call)


def anchor_places(record: Record, pattern: TextPattern, *, repeats: bool) -> Iterator[TextPlace]:
    """Where the whole state holds the text, if the record has an anchor."""
    return _within("state", parsed(record.anchor.state if record.anchor else ""), pattern, repeats=repeats)


def all_places(record: Record, pattern: TextPattern) -> Iterator[TextPlace]:
    """Every place in the record, whether or not the text is new there."""
    yield from content_places(record, pattern, lambda *_: False)
    for op in record.ops:
        yield from _within("state", parsed(op.new), pattern, op.path, repeats=True)
        tokens = op.path.split("/")
        if (excerpt := pattern.excerpt(op.path)) is not None:
            depth = next((at for at, token in enumerate(tokens, 1) if pattern.excerpt(token)), len(tokens))
            yield TextPlace("state", "/".join(tokens[:depth]), excerpt, repeats=True)
    for call in causes_of(record):
        for name in ("kind", "name", "id"):
            yield from _within("cause", getattr(call, name), pattern, f"/{name}")
    yield from _within("intent", record.intent, pattern)
    yield from _within("tags", record.tags, pattern, repeats=True)
    facts = {name: text for name, text in record.ext.items() if name != CALLS}
    yield from _within("metadata", facts, pattern, repeats=True)
    ids = [("agent_id", record.agent_id), ("type", record.agent_type), ("writer", record.writer)]
    ids += [("trace_id", record.trace_id), *(("parents", each.agent_id) for each in record.parents)]
    ids += [("clock", name) for name in record.clock]
    if anchor := record.anchor:
        yield from anchor_places(record, pattern, repeats=True)
        yield from _within("metadata", parsed(anchor.metadata), pattern, repeats=True)
        ids += [("clock", name) for name in anchor.clock] + [("resources", name) for name in anchor.resources]
    for field, name in ids:
        yield from _within("id", name, pattern, f"/{field}", repeats=True)


def leaves(document: Json, pattern: TextPattern) -> Iterator[tuple[str, str, str]]:
    """The path of each key, string and number that holds the text, an excerpt, and all of its text."""
    waiting = [("", "", document)]
    while waiting:
        path, key, value = waiting.pop()
        text = value if type(value) is str else jsontext.dumps(value) if type(value) in (int, float) else ""
        if excerpt := pattern.excerpt(text):
            yield path, excerpt, text
        elif excerpt := _in_key(key, pattern):
            yield path, excerpt, key
        if type(value) is dict:
            waiting += reversed([(f"{path}/{pointer.escape(k)}", k, each) for k, each in value.items()])
        elif type(value) is list:
            waiting += reversed([(f"{path}/{at}", "", each) for at, each in enumerate(value)])


def parsed(text: str) -> Json:
    """What is not JSON, such as an input that was cut short, is searched as one string."""
    try:
        return jsontext.loads(text) if text else ""
    except InvalidInput:
        return text


def _only_grew(op: Op, pattern: TextPattern) -> bool:
    """Whether a string got a piece that adds no match. While it is short, a stream replaces it whole."""
    old, new = parsed(op.old), parsed(op.new)
    if type(old) is not str or type(new) is not str or not new.startswith(old):
        return False
    piece = new[len(old) :]
    return not (pattern.excerpt(piece) or pattern.excerpt_across(old, piece))


def _in_key(key: str, pattern: TextPattern) -> str | None:
    own = key.removeprefix(_KEY_TAG)
    return None if own.startswith(_TYPE_TAG) else pattern.excerpt(own)


def _within(
    part: Part,
    value: Json,
    pattern: TextPattern,
    path: str = "",
    *,
    repeats: bool = False,
    call: StoredCall | None = None,
) -> Iterator[TextPlace]:
    return (TextPlace(part, path + at, excerpt, repeats, call) for at, excerpt, _ in leaves(value, pattern))
