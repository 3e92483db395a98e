"""The stretches of time in which a field held one value, found by replaying an agent."""

from collections.abc import Iterator
from dataclasses import dataclass

from statelog_history.reader import Reader
from statelog_schemas.errors import BrokenChain, NotFound
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Op
from statelog_schemas.state.pointer import MISSING, Tokens


@dataclass(slots=True)
class FieldSpan:
    agent_id: str
    agent_type: str
    path: Tokens
    value: Json
    version: int
    since_us: int
    timed: bool
    until_us: int | None = None
    next_value: Json = MISSING


def replay_each(
    reader: Reader, agents: list[str], path: str, skipped: list[str]
) -> Iterator[list[FieldSpan]]:
    """Each agent's spans. One whose history is broken is added to `skipped` instead."""
    pattern = pointer.parse(path)
    for agent_id, steps in reader.walk_many(agents):
        spans: list[FieldSpan] = []
        running: dict[Tokens, FieldSpan] = {}
        before: Json = MISSING
        try:
            for record, head in steps:
                values = _touched(before, head.state, record.ops, pattern)
                # Where a history was cut, nothing says since when the first record's values have been held.
                timed = not record.time_unknown and (before is not MISSING or record.version == 0)
                before = head.state
                for tokens, value in values.items():
                    if (span := running.get(tokens)) and not same_value(span.value, value):
                        span.until_us, span.next_value = record.time_us, value
                        span.timed &= not record.time_unknown
                        del running[tokens]
                for tokens in sorted(
                    each for each in values if each not in running and values[each] is not MISSING
                ):
                    start = (record.version, record.time_us, timed)
                    running[tokens] = FieldSpan(agent_id, record.agent_type, tokens, values[tokens], *start)
                    spans.append(running[tokens])
        except (BrokenChain, NotFound):
            skipped.append(agent_id)
        else:
            yield spans


def _touched(before: Json, after: Json, ops: list[Op], pattern: Tokens) -> dict[Tokens, Json]:
    """The paths that a pattern names and a record may have changed, each with its new value or MISSING.

    Only the parts that the ops reach are searched, so a record costs its own size and not the state's.
    """
    roots: set[Tokens] = {()} if before is MISSING else set()
    # For each list that gained or lost an item, the first place from which its items may have moved.
    shifted: dict[Tokens, int] = {}
    for op in ops:
        tokens = pointer.parse(op.path)
        roots.add(tokens[: len(pattern)])
        moves = op.op in ("add", "remove") and 0 < len(tokens) <= len(pattern)
        if moves and (place := pointer.index(tokens[-1])) is not None:
            shifted[tokens[:-1]] = min(place, shifted.get(tokens[:-1], place))
    for parent, place in shifted.items():
        lists = [items for state in (before, after) if type(items := pointer.lookup(state, parent)) is list]
        if pointer.overlaps(pattern, parent):
            roots.update((*parent, str(each)) for each in range(place, max(map(len, lists), default=0)))
    values: dict[Tokens, Json] = {}
    for root in (each for each in roots if pointer.overlaps(pattern, each)):
        for state in (before, after):
            found = pointer.expand(pointer.lookup(state, root), pattern[len(root) :], root)
            values.update((tokens, pointer.lookup(after, tokens)) for tokens, _ in found)
    return values


def same_value(left: Json, right: Json) -> bool:
    return left is right or (left == right and one_spelling(left) == one_spelling(right))


def one_spelling(value: Json) -> str | None:
    """One spelling for values that are equal as JSON, whatever their key order or 1.0 for 1."""
    return None if value is MISSING else jsontext.canonical(_whole(value)).decode()


def _whole(value: Json) -> Json:
    if type(value) is dict:
        return {key: _whole(item) for key, item in value.items()}
    if type(value) is list:
        return [_whole(item) for item in value]
    return int(value) if type(value) is float and value.is_integer() else value
