"""One field over time: who held a value, and for how long.

SQL answers for every agent that only sets the field or a parent, as field_changes.py explains. Other agents
are replayed, as are all that have the path when it holds a `*`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sized
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from statelog_history.queries.browse import equal_to, time_sql
from statelog_history.queries.field_changes import FieldChanges, FieldEdit
from statelog_history.queries.field_replay import FieldSpan, one_spelling, replay_each, same_value
from statelog_history.queries.fleet import FleetRange
from statelog_history.reader import Reader
from statelog_schemas.api.fleet import DurationsAnswer, HeldAnswer
from statelog_schemas.errors import InvalidInput
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.times import format_us

TRANSITIONS_MAX = 10_000

_AGENTS_PER_QUERY = 50_000

# For a value, or a value and the next, the length of each stretch.
_Seconds = dict[tuple[str | None, ...], list[float]]


class _Stretch(NamedTuple):
    """A row of held()."""

    agent_id: str
    agent_type: str
    path: str
    version: int
    since_us: int
    until_us: int | None


def held(reader: Reader, path: str, value: Json, scope: FleetRange, limit: int) -> HeldAnswer:
    """The agents whose field held a value at some time in a range, with the first such stretch of each.

    Numbers are compared by value, so 1 finds 1.0. `skipped` names agents whose history is broken.
    """
    rows: list[_Stretch] = []
    # The text of an object depends on the order of its keys, so SQL cannot compare it.
    if type(value) in (dict, list) or "*" in pointer.parse(path):
        replayed = _having(reader, path, replace(scope, since_us=0))
    else:
        rows, replayed = _held_in_sql(reader, path, value, scope, limit + 1)
    skipped: list[str] = []
    for spans in replay_each(reader, replayed, path, skipped):
        fitting = [span for span in spans if same_value(span.value, value) and _within(span, scope)]
        if it := min(fitting, key=lambda span: span.version, default=None):
            rows.append(
                _Stretch(
                    it.agent_id, it.agent_type, pointer.join(it.path), it.version, it.since_us, it.until_us
                )
            )
    found: list[Any] = [
        {
            "agent_id": row.agent_id,
            "agent_type": row.agent_type,
            "path": row.path,
            "version": row.version,
            "since": format_us(row.since_us),
            "until": row.until_us and format_us(row.until_us),
        }
        for row in sorted(rows)[:limit]
    ]
    return {"rows": found, "more": len(rows) > limit, "skipped": skipped}


def _held_in_sql(
    reader: Reader, path: str, value: Json, scope: FleetRange, wanted: int
) -> tuple[list[_Stretch], list[str]]:
    """The stretches of at least the first `wanted` agents, and the agents that must be replayed instead."""
    field = FieldChanges(reader, path, scope)
    [[text]] = reader.engine.rows("SELECT JSONExtractRaw(%(value)s)", {"value": jsontext.dumps(value)})
    rows: list[_Stretch] = []
    replayed: set[str] = set()
    for types in _agents(reader, scope, 2 * wanted):
        rows += _held_among(reader, field, scope, text, types, replayed)
        if len(rows) >= wanted:
            break
    rows = sorted(rows)[:wanted]
    later = field.next_after_range(row.agent_id for row in rows if row.until_us is None)
    replayed.update(agent_id for agent_id, change in later.items() if change.unclear)
    ended = (row._replace(until_us=later[row[0]].time_us) if row[0] in later else row for row in rows)
    return [row for row in ended if row.agent_id not in replayed], sorted(replayed)


def _held_among(
    reader: Reader,
    field: FieldChanges,
    scope: FleetRange,
    text: str,
    types: dict[str, str],
    replayed: set[str],
) -> Iterator[_Stretch]:
    """One page of agents. A stretch that outlasts the range has no end yet. Adds to `replayed`."""
    # For each agent that changed the field: whether it came into the range with the value, the first change
    # that gave it the value, and the time at which it then lost it.
    active = reader.engine.rows(
        f"""WITH changes[1].before = %(text)s AND changes[1].time_us > {scope.since_us:d} AS came_with,
            if(came_with, 0, arrayFirstIndex(c -> c.after = %(text)s, changes)) AS at
        SELECT agent_id, doubtful, came_with, if(at > 0, [changes[at].version, changes[at].time_us], []),
            if(at < length(changes), changes[at + 1].time_us, NULL)
        FROM ({field.in_range_sql("agent_id BETWEEN %(first)s AND %(last)s")})""",
        {**field.parameters, "text": text, "first": min(types), "last": max(types)},
    )
    path = field.parameters["path"]
    # The agents that may have had the value before the range, and until when.
    carried: dict[str, int | None] = dict.fromkeys(types)
    for agent_id, doubtful, came_with, start, until_us in (row for row in active if row[0] in types):
        if came_with and not doubtful:
            carried[agent_id] = until_us
            continue
        del carried[agent_id]
        if doubtful:
            replayed.add(agent_id)
        elif start:
            yield _Stretch(agent_id, types[agent_id], path, start[0], start[1], until_us)
    earlier = field.last_before_range(carried)
    for agent_id, until_us in carried.items():
        change = earlier.get(agent_id)
        if change and not change.unclear and change.after == text:
            yield _Stretch(agent_id, types[agent_id], path, change.version, change.time_us, until_us)
        elif until_us is not None or (change and change.unclear):
            replayed.add(agent_id)


def _agents(reader: Reader, scope: FleetRange, size: int) -> Iterator[dict[str, str]]:
    """The type of each agent, in order of id and in pages that grow from a size."""
    after = ""
    while page := reader.engine.rows(
        f"""SELECT agent_id, agent_type FROM heads
        WHERE agent_id > %(after)s AND {equal_to({"agent_type": scope.agent_type})}
        ORDER BY agent_id LIMIT {size:d}""",
        {"after": after, "agent_type": scope.agent_type},
    ):
        yield dict(map(tuple, page))
        after, size = page[-1][0], min(4 * size, _AGENTS_PER_QUERY)


def durations(reader: Reader, path: str, scope: FleetRange) -> DurationsAnswer:
    """How long a field kept each value, and how long before each next one. Values are JSON text.

    It counts the stretches that began in the range and have ended.
    """
    transitions: _Seconds = defaultdict(list)
    if "*" in pointer.parse(path):
        replayed = dict.fromkeys(_having(reader, path, scope), 0)
    else:
        replayed = _durations_in_sql(reader, path, scope, transitions)
    skipped: list[str] = []
    for spans in replay_each(reader, sorted(replayed), path, skipped):
        for span in spans:
            counts = scope.since_us <= span.since_us <= scope.until_us and span.timed
            if counts and span.until_us is not None and span.version >= replayed[span.agent_id]:
                transitions[one_spelling(span.value), one_spelling(span.next_value)].append(
                    (span.until_us - span.since_us) / 1e6
                )
    _refuse_too_many(path, transitions)
    statuses: _Seconds = defaultdict(list)
    for key, seconds in transitions.items():
        statuses[key[:1]] += seconds
    return {"statuses": _spreads(statuses), "transitions": _spreads(transitions), "skipped": skipped}


def _durations_in_sql(reader: Reader, path: str, scope: FleetRange, transitions: _Seconds) -> dict[str, int]:
    """Adds to `transitions`. Returns the agents to replay, each with the first version not yet counted."""
    # Most stretches end soon, and it costs less to read a little further at once than to come back.
    field = FieldChanges(reader, path, replace(scope, until_us=2 * scope.until_us - scope.since_us))
    # A stretch whose end was read is counted here. Each agent's last is handed out.
    rows = reader.engine.rows(
        f"""WITH at = length(changes) AS is_last, began.time_us <= %(until)s AS in_range
        SELECT if(is_last, '', began.after), if(is_last, '', ended.after),
            groupArrayIf((ended.time_us - began.time_us) / 1e6, NOT is_last),
            groupArrayIf((agent_id, doubtful, began), is_last AND (doubtful OR in_range))
        FROM (SELECT * FROM ({field.in_range_sql()}) WHERE arrayExists(c -> c.time_us <= %(until)s, changes))
        ARRAY JOIN changes AS began, arrayRotateLeft(changes, 1) AS ended, arrayEnumerate(changes) AS at
        WHERE is_last
            OR (in_range AND NOT (doubtful OR began.after = '' OR began.time_unknown OR ended.time_unknown))
        GROUP BY 1, 2 LIMIT {TRANSITIONS_MAX + 2}""",
        {**field.parameters, "until": scope.until_us},
    )
    _refuse_too_many(path, rows[1:])
    spelled = cache(lambda text: one_spelling(jsontext.loads(text)) if text else None)
    replayed, running = {}, {}
    for value, following, seconds, last_changes in rows:
        if seconds:
            transitions[spelled(value), spelled(following)] += seconds
        for agent_id, doubtful, change in last_changes:
            if doubtful:
                replayed[agent_id] = 0
            elif (began := FieldEdit(*change)).after and not began.time_unknown:
                running[agent_id] = began
    for agent_id, ended in field.next_after_range(running).items():
        began = running[agent_id]
        if ended.unclear or ended.before != began.after:
            replayed[agent_id] = began.version
        elif not ended.time_unknown:
            transitions[spelled(began.after), spelled(ended.after)].append(
                (ended.time_us - began.time_us) / 1e6
            )
    return replayed


def _refuse_too_many(path: str, transitions: Sized) -> None:
    if len(transitions) > TRANSITIONS_MAX:
        raise InvalidInput(
            f"{path!r} has over {TRANSITIONS_MAX:,} different transitions, so it is no status."
        )


def _having(reader: Reader, path: str, scope: FleetRange) -> list[str]:
    """The agents with a record in the range that has the path's first key, in an anchor or in an op."""
    tokens = pointer.parse(path)
    top = tokens[0] if tokens and tokens[0] != "*" and pointer.index(tokens[0]) is None else None
    touched = "arrayExists(p -> p = '' OR startsWith(p || '/', %(top_path)s), ops.path)"
    condition = "1" if top is None else f"(has_anchor AND JSONHas(anchor_state, %(top)s)) OR {touched}"
    found = reader.engine.rows(
        f"""SELECT DISTINCT agent_id FROM records
        WHERE time BETWEEN {time_sql(scope.since_us)} AND {time_sql(scope.until_us)}
            AND {equal_to({"agent_type": scope.agent_type})} AND ({condition}) ORDER BY agent_id""",
        {"agent_type": scope.agent_type, "top": top, "top_path": f"/{pointer.escape(top or '')}/"},
    )
    return [agent_id for (agent_id,) in found]


def _within(span: FieldSpan, scope: FleetRange) -> bool:
    if span.since_us > scope.until_us:
        return False
    return span.until_us is None or span.until_us > scope.since_us or span.since_us >= scope.since_us


def _spreads(groups: _Seconds) -> list[Any]:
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
