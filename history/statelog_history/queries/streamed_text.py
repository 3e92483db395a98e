"""Text that no one record holds, because it was appended to a string in pieces.

A *stretch* is the appends to one path with nothing between them that could set, trim or move that string.
ClickHouse joins each stretch. If the text lies across appends, then a stretch holds it, or a stretch begins
with an ending of it, and the rest was there before. That narrows the agents down, and only those are
replayed. So lists that shift, trims and branches need no special care.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from statelog_history.queries.text_pattern import TextPattern
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Record
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor, Op, parse_value
from statelog_schemas.state.pointer import MISSING


class StreamedMatch(NamedTuple):
    """The record whose append at `path` completed the text."""

    record: Record
    path: str
    excerpt: str


def streaming_agents_sql(pattern: TextPattern, agents: str) -> str:
    """A query for the agents in which appends may have completed the text, in order."""
    completes = pattern.completed_sql("JSONExtractString(new)")
    appending = f"""agent_id IN (SELECT agent_id FROM records WHERE ({agents})
        AND arrayExists((op, new) -> op = 'append' AND {completes}, ops.op, ops.new))"""
    first_half = f"""SELECT agent_id FROM records WHERE {appending} AND (
        arrayExists(new -> {pattern.first_half_sql("new")}, ops.new)
        OR {pattern.first_half_sql("anchor_state")})"""
    return completing_agents_sql(pattern, stretches_sql(appending), first_half)


def stretches_sql(records: str, section: str = "0") -> str:
    """A query for the stretches of some records. One also ends where the expression `section` changes."""
    # Where there are branches, the order of versions does not say which piece follows which.
    pieces = f"""SELECT DISTINCT agent_id, version, hash, place, o.op AS op, o.path AS path,
            if(op = 'append', JSONExtractString(o.new), '') AS piece,
            op != 'append' OR agent_id IN (SELECT agent_id FROM off_line) AS breaks
        FROM records ARRAY JOIN ops AS o, arrayEnumerate(ops) AS place
        WHERE {records} AND (o.op != 'replace' OR left(o.new, 1) IN ('"', '[', '{{'))"""
    return f"""SELECT agent_id, {section} AS section, max(op = 'trim') AS trimmed,
            arrayStringConcat(arrayMap(p -> p.3, arraySort(groupArray((version, place, piece))))) AS joined
        FROM (
            SELECT *, sum(breaks) OVER (PARTITION BY agent_id ORDER BY version, hash, place) AS stretch
            FROM ({pieces})
        ) WHERE op IN ('append', 'trim') GROUP BY agent_id, section, stretch, path"""


def completing_agents_sql(pattern: TextPattern, stretches: str, first_half: str) -> str:
    """A query for the agents whose stretches may complete the text, in order.

    `first_half` is a query for the agents with a record that may hold the first half of the text.
    """
    # A stretch that supplies less than half of the text needs the first half from somewhere. A record holds
    # that, or a stretch, or it lies across the start of a stretch that ends inside the text or was trimmed.
    return f"""SELECT agent_id FROM (
            SELECT agent_id,
                {pattern.held_sql("joined")} OR {pattern.completed_sql("joined", most_of_it=True)} AS sure,
                {pattern.completed_sql("joined")} AS completing,
                trimmed OR {pattern.first_half_sql("joined")} OR {pattern.inside_sql("joined")} AS beginning
            FROM ({stretches})
            UNION ALL SELECT agent_id, 0, 0, 1 FROM ({first_half})
        ) GROUP BY agent_id HAVING max(sure) OR (max(completing) AND max(beginning)) ORDER BY agent_id"""


def matches_across_appends(records: Iterable[Record], pattern: TextPattern) -> Iterator[StreamedMatch]:
    """`records` are one agent's, with its branches, in order of version."""
    states: dict[bytes, Json] = {}
    # By path, the end of what was appended. After a gap no state is known, and this is all there is.
    endings: dict[str, str] = {}
    for _, rivals in groupby(records, lambda record: record.version):
        before, states = states, {}
        for record in rivals:
            editor = Editor(before[record.prev_hash], check=False) if record.prev_hash in before else None
            for op in record.ops:
                try:
                    if op.op == "append" and type(piece := jsontext.loads(op.new)) is str:
                        text = _text_at(editor, op) if editor else endings.get(op.path, "")
                        endings[op.path] = (text[-pattern.length_max :] + piece)[-pattern.length_max :]
                        if excerpt := pattern.excerpt_across(text, piece):
                            yield StreamedMatch(record, op.path, excerpt)
                    if editor:
                        editor.apply(op)
                except InvalidInput:
                    editor = None
            if (state := editor.state if editor else _anchored_state(record)) is not MISSING:
                states[record.hash] = state


def _text_at(editor: Editor, op: Op) -> str:
    return text if type(text := pointer.lookup(editor.state, pointer.parse(op.path))) is str else ""


def _anchored_state(record: Record) -> Json:
    try:
        return parse_value(record.anchor.state) if record.anchor else MISSING
    except InvalidInput:
        return MISSING
