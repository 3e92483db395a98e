"""One field over time: who held a value, and for how long.

The view `field_spans` answers for every agent that only ever set the field or a parent. It cannot
see an edit inside the value, an appended string or a list that shifts. Agents that did any of these
are found in SQL and replayed here, as are all agents when the path holds a `*`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from statelog_history.queries.browse import equal_to, time_sql
from statelog_history.queries.fleet import FleetRange
from statelog_history.reader import Reader
from statelog_schemas.api.fleet import DurationsAnswer, HeldAnswer
from statelog_schemas.errors import BrokenChain, InvalidInput, NotFound
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Op
from statelog_schemas.state.pointer import MISSING, Tokens
from statelog_schemas.times import format_us

TRANSITIONS_MAX = 10_000

_US = "toUnixTimestamp64Micro"
_SPANS = "field_spans(path = %(path)s)"


@dataclass(slots=True)
class _Span:
    agent_id: str
    agent_type: str
    path: Tokens
    value: Json
    version: int
    since_us: int
    timed: bool
    until_us: int | None = None
    next_value: Json = MISSING


def held(reader: Reader, path: str, value: Json, scope: FleetRange, limit: int) -> HeldAnswer:
    """The agents whose field held a value at some time in a range, with the first such stretch of each.

    Numbers are compared by value, so 1 finds 1.0. `skipped` names agents whose history is broken.
    """
    given = {"path": path, "value": jsontext.dumps(value), "agent_type": scope.agent_type}
    # The text of an object depends on the order of its keys, so SQL cannot compare it.
    replayed = _to_replay(reader, path, {"agent_type": scope.agent_type}, every=type(value) in (dict, list))
    rows = reader.engine.rows(
        f"""SELECT agent_id, agent_type, %(path)s, version, {_US}(since), {_US}(until) FROM {_SPANS}
        WHERE value = JSONExtractRaw(%(value)s) AND {equal_to({"agent_type": scope.agent_type})}
            AND since <= {time_sql(scope.until_us)}
            AND ifNull(until > {time_sql(scope.since_us)} OR since = until
            AND since >= {time_sql(scope.since_us)}, 1) AND agent_id NOT IN %(replayed)s
        ORDER BY agent_id, version LIMIT 1 BY agent_id LIMIT {limit + 1:d}""",
        {**given, "replayed": ["", *replayed]},
    )
    skipped: list[str] = []
    for spans in _replay_each(reader, replayed, path, skipped):
        fitting = [span for span in spans if _equal(span.value, value) and _within(span, scope)]
        if span := min(fitting, key=lambda span: span.version, default=None):
            rows.append(
                [
                    span.agent_id,
                    span.agent_type,
                    pointer.join(span.path),
                    span.version,
                    span.since_us,
                    span.until_us,
                ]
            )
    names = ("agent_id", "agent_type", "path", "version", "since", "until")
    found: list[Any] = [
        dict(zip(names, (*row[:4], format_us(row[4]), row[5] and format_us(row[5])), strict=True))
        for row in sorted(rows)[:limit]
    ]
    return {"rows": found, "more": len(rows) > limit, "skipped": skipped}


def durations(reader: Reader, path: str, scope: FleetRange) -> DurationsAnswer:
    """How long a field kept each value, and how long before each next one. Values are JSON text.

    It counts the stretches that began in the range and have ended.
    """
    filters = {"agent_type": scope.agent_type}
    replayed = _to_replay(reader, path, filters)
    rows = reader.engine.rows(
        f"""SELECT value, next_value, groupArray(seconds) FROM {_SPANS}
        WHERE value IS NOT NULL AND seconds IS NOT NULL AND {equal_to(filters)}
            AND agent_id NOT IN %(replayed)s
            AND since BETWEEN {time_sql(scope.since_us)} AND {time_sql(scope.until_us)}
        GROUP BY value, next_value LIMIT {TRANSITIONS_MAX + 1}""",
        {**filters, "path": path, "replayed": ["", *replayed]},
    )
    transitions: dict[tuple[str | None, ...], list[float]] = defaultdict(list)
    for value, following, seconds in rows:
        transitions[_text(jsontext.loads(value)), following and _text(jsontext.loads(following))] += seconds
    skipped: list[str] = []
    for spans in _replay_each(reader, replayed, path, skipped):
        for span in spans:
            if span.until_us is not None and span.timed and scope.since_us <= span.since_us <= scope.until_us:
                transitions[_text(span.value), _text(span.next_value)].append(
                    (span.until_us - span.since_us) / 1e6
                )
    if max(len(rows), len(transitions)) > TRANSITIONS_MAX:
        raise InvalidInput(
            f"{path!r} has over {TRANSITIONS_MAX:,} different transitions, so it is no status."
        )
    statuses: dict[tuple[str | None, ...], list[float]] = defaultdict(list)
    for key, seconds in transitions.items():
        statuses[key[:1]] += seconds
    return {"statuses": _spreads(statuses), "transitions": _spreads(transitions), "skipped": skipped}


def _to_replay(reader: Reader, path: str, filters: dict[str, Any], every: bool = False) -> list[str]:
    tokens = pointer.parse(path)
    where = equal_to(filters)
    if every or "*" in tokens:
        # Only an agent that has the path's first key in an anchor or in an op can ever have held it.
        top = tokens[0] if tokens and tokens[0] != "*" and pointer.index(tokens[0]) is None else None
        touched = "arrayExists(p -> p = '' OR startsWith(p || '/', %(top_path)s), ops.path)"
        condition = "1" if top is None else f"(has_anchor AND JSONHas(anchor_state, %(top)s)) OR {touched}"
        given: dict[str, Any] = {"top": top, "top_path": f"/{pointer.escape(top or '')}/"}
    else:
        condition = """arrayExists((op, p) -> startsWith(p, %(path)s || '/')
            OR (p = %(path)s AND op IN ('append', 'trim'))
            OR (op IN ('add', 'remove') AND has(%(lists)s, replaceRegexpOne(p, '/[0-9]+$', '/'))),
            ops.op, ops.path)"""
        lists = [
            f"{pointer.join(tokens[:at])}/"
            for at, token in enumerate(tokens)
            if re.fullmatch("[0-9]+", token)
        ]
        given = {"lists": lists or ["-"]}
    found = reader.engine.rows(
        f"SELECT DISTINCT agent_id FROM records WHERE {where} AND ({condition}) ORDER BY agent_id",
        {**filters, **given, "path": path},
    )
    return [agent_id for (agent_id,) in found]


def _replay_each(reader: Reader, agents: list[str], path: str, skipped: list[str]) -> Iterator[list[_Span]]:
    pattern = pointer.parse(path)
    for agent_id, steps in reader.walk_many(agents):
        spans: list[_Span] = []
        running: dict[Tokens, _Span] = {}
        before: Json = MISSING
        try:
            for record, head in steps:
                values = _touched(before, head.state, record.ops, pattern)
                before = head.state
                for tokens, value in values.items():
                    if (span := running.get(tokens)) and not _equal(span.value, value):
                        span.until_us, span.next_value = record.time_us, value
                        span.timed &= not record.time_unknown
                        del running[tokens]
                for tokens in sorted(
                    each for each in values if each not in running and values[each] is not MISSING
                ):
                    start = (record.version, record.time_us, not record.time_unknown)
                    running[tokens] = _Span(agent_id, record.agent_type, tokens, values[tokens], *start)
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


def _within(span: _Span, scope: FleetRange) -> bool:
    if span.since_us > scope.until_us:
        return False
    return span.until_us is None or span.until_us > scope.since_us or span.since_us >= scope.since_us


def _equal(left: Json, right: Json) -> bool:
    return left is right or (left == right and _text(left) == _text(right))


def _text(value: Json) -> str | None:
    """One spelling for values that are equal as JSON, whatever their key order or 1.0 for 1."""
    return None if value is MISSING else jsontext.canonical(_whole(value)).decode()


def _whole(value: Json) -> Json:
    if type(value) is dict:
        return {key: _whole(item) for key, item in value.items()}
    if type(value) is list:
        return [_whole(item) for item in value]
    return int(value) if type(value) is float and value.is_integer() else value


def _spreads(groups: dict[tuple[str | None, ...], list[float]]) -> list[Any]:
    rows = []
    for key, seconds in sorted(groups.items(), key=lambda group: (-len(group[1]), str(group[0]))):
        seconds.sort()
        # The same ranks as ClickHouse's quantileExact.
        p50, p99 = (float(seconds[int(level * len(seconds))]) for level in (0.5, 0.99))
        names = dict(zip(("value", "next_value"), key, strict=False))
        rows.append(
            {
                **names,
                "count": len(seconds),
                "p50_seconds": p50,
                "p99_seconds": p99,
                "max_seconds": float(seconds[-1]),
            }
        )
    return rows
