"""The records that changed one field, found in SQL and within a range of time.

An op holds the value that it replaced as well as the new one. So one record shows whether it changed the
field, and the records before the range need not be read. That fails for an edit inside the value, an
appended string or a list that shifts. Such a change is marked as unclear, and only a replay can settle it.

Values here are JSON text as ClickHouse spells it, and '' where the field does not exist.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from statelog_history.queries import bulk
from statelog_history.queries.browse import equal_to, time_sql
from statelog_history.queries.fleet import FleetRange
from statelog_history.reader import NOT_OFF_LINE, Reader
from statelog_schemas.limits import TIME_US_MAX
from statelog_schemas.state import pointer

# A search beyond the range looks this many times the range's length away, and then without a limit.
_REACHES = (1, 30)

_NEVER = "false"
_UNCLEAR = """arrayExists((op, p) -> startsWith(p, %(path)s || '/')
    OR (p = %(path)s AND op IN ('append', 'trim')) {shifts}, ops.op, ops.path)"""
_SHIFTS = "OR (op IN ('add', 'remove') AND has(%(lists)s, replaceRegexpOne(p, '/[0-9]+$', '/')))"
_CHANGE = """CAST((version, toUnixTimestamp64Micro(time), time_unknown, before, after, unclear),
    'Tuple(version Int64, time_us Int64, time_unknown Bool, before String, after String, unclear Bool)')"""


class FieldEdit(NamedTuple):
    version: int
    time_us: int
    time_unknown: bool
    before: str
    after: str
    unclear: bool


class FieldChanges:
    """`parameters` are those that the SQL from this class needs."""

    def __init__(self, reader: Reader, path: str, scope: FleetRange) -> None:
        self._reader, self._scope = reader, scope
        tokens = pointer.parse(path)
        numbered = [at for at, token in enumerate(tokens) if re.fullmatch("[0-9]+", token)]
        self.parameters: dict[str, Any] = {
            "path": path,
            "tokens": ["", *tokens],
            "setters": [pointer.join(tokens[:depth]) for depth in range(len(tokens) + 1)],
            "lists": [f"{pointer.join(tokens[:at])}/" for at in numbered],
            "agent_type": scope.agent_type,
        }

    def in_range_sql(self, agents: str = "1") -> str:
        """A row for each agent that changed the field in the range: agent_id, changes, doubtful.

        An agent is doubtful if a change is unclear, or does not start from what the one before it left.
        """
        within = _between(self._scope.since_us, self._scope.until_us)
        return f"""SELECT agent_id, arrayCompact(arraySort(groupArray(change))) AS changes,
            arrayExists(c -> c.unclear, changes) OR arrayExists(
                (a, b) -> a.after != b.before, arrayPopBack(changes), arrayPopFront(changes)) AS doubtful
            FROM ({self._changes_sql(within, agents)}) GROUP BY agent_id"""

    def next_after_range(self, agents: Iterable[str]) -> dict[str, FieldEdit]:
        end = self._scope.until_us
        windows = ((end + near + 1, end + far) for near, far in self._reaches())
        return self._nearest(agents, windows, "argMin(change, change.version)")

    def last_before_range(self, agents: Iterable[str]) -> dict[str, FieldEdit]:
        """For a history that was cut since the field's last change, its first record stands in."""
        start, agents = self._scope.since_us, set(agents)
        windows = ((start - far, start - near - 1) for near, far in self._reaches())
        found = self._nearest(agents, windows, "argMax(change, change.version)")
        if not (unchanged := agents - found.keys()):
            return found
        anchored = f"""agent_id IN {bulk.AGENTS} AND has_anchor AND {_between(0, self._scope.until_us)}"""
        return found | self._by_agent(
            f"""WITH '' AS before, {_value_sql("anchor_state", "''")} AS after, false AS unclear
            SELECT agent_id, argMin({_CHANGE}, version) FROM main_line WHERE {anchored}
            GROUP BY agent_id HAVING min(version) > 0""",
            unchanged,
        )

    def _reaches(self) -> Iterator[tuple[int, int]]:
        length = self._scope.until_us - self._scope.since_us + 1
        return pairwise([0, *(times * length for times in _REACHES), sys.maxsize])

    def _nearest(
        self, agents: Iterable[str], windows: Iterable[tuple[int, int]], pick: str
    ) -> dict[str, FieldEdit]:
        found: dict[str, FieldEdit] = {}
        wanted = set(agents)
        for first_us, last_us in windows:
            if not (wanted := wanted - found.keys()) or (window := _between(first_us, last_us)) == _NEVER:
                break
            changes = self._changes_sql(window, f"agent_id IN {bulk.AGENTS}")
            found |= self._by_agent(f"SELECT agent_id, {pick} FROM ({changes}) GROUP BY agent_id", wanted)
        return found

    def _by_agent(self, sql: str, agents: Iterable[str]) -> dict[str, FieldEdit]:
        rows = self._reader.engine.rows(sql, self.parameters | bulk.packed(agents=agents))
        return {agent_id: FieldEdit(*change) for agent_id, change in rows}

    def _changes_sql(self, window: str, agents: str) -> str:
        unclear = _UNCLEAR.format(shifts=_SHIFTS if self.parameters["lists"] else "")
        old = _value_sql("ops.old[first]", "ops.path[first]")
        new = _value_sql("if(last = 0, anchor_state, ops.new[last])", "ops.path[last]")
        return f"""SELECT agent_id, {_CHANGE} AS change FROM (
                WITH arrayMap(p -> has(%(setters)s, p), ops.path) AS sets, indexOf(sets, 1) AS first,
                    arrayLastIndex(it -> it, sets) AS last
                SELECT agent_id, version, time, time_unknown,
                    {unclear} AS unclear, {old} AS before, {new} AS after
                FROM records PREWHERE {window}
                WHERE {agents} AND {equal_to({"agent_type": self._scope.agent_type})}
                    AND (first > 0 OR version = 0 OR unclear)
                    AND _wrong_hash = '' AND {NOT_OFF_LINE.format(agents=agents)})
            WHERE unclear OR before != after"""


def _between(first_us: int, last_us: int) -> str:
    is_empty = last_us < 0 or first_us > TIME_US_MAX
    return _NEVER if is_empty else f"time BETWEEN {time_sql(first_us)} AND {time_sql(last_us)}"


def _value_sql(text: str, its_path: str) -> str:
    """The field's value within JSON text that lies at the field's own path, or at one above it."""
    return f"""if({its_path} = %(path)s, JSONExtractRaw({text}), arrayFold(
        (json, token) -> if(startsWith(json, '['),
            JSONExtractRaw(json, ifNull(toUInt32OrNull(token) + 1, 0)), JSONExtractRaw(json, token)),
        arraySlice(%(tokens)s, 2 + countSubstrings({its_path}, '/')), {text}))"""
