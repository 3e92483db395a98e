"""One page of an agent's conversation, read from the store with every hash checked.

A page is a range of versions. It is read with some records before it, in which its results find their calls.
"""

from collections.abc import Sequence
from itertools import accumulate

from statelog_history.queries.browse import time_sql
from statelog_history.reader import MAIN, Reader
from statelog_schemas.api.conversation import ConversationAnswer, GetConversation
from statelog_schemas.limits import MIB
from statelog_schemas.prices import Prices
from statelog_schemas.record.calls import CALLS
from statelog_schemas.record.chain import CLOCK_SKEW_US_MAX
from statelog_schemas.record.marks import RUN_STATUS
from statelog_server.conversation.items import StoryItem, StoryStep
from statelog_server.conversation.showing import StepShower
from statelog_server.conversation.storyline import Storyline
from statelog_sinks.clickhouse.derived import DELTA_BYTES_SQL

# How many records before a page are read too, not counting those that only stream text.
CONTEXT_RECORDS = 120
# Each of these holds for a page, and again for what is read before it.
VERSIONS_MAX = 10_000
READ_BYTES_MAX = 8 * MIB
CHILDREN_MAX = 500

# A short string that grows is replaced whole. Its old value is JSON text, and so ends in a quote.
_GROWS = """op.1 = 'append' OR (op.1 = 'replace' AND startsWith(op.3, '"')
    AND startsWith(op.4, substring(op.3, 1, length(op.3) - 1)))"""
_ONLY_STREAMS = f"""notEmpty(ops) AND arrayAll(op -> {_GROWS}, ops) AND cause_kind IN ('', 'llm_call')
    AND NOT hasAny(mapKeys(ext), ['{CALLS}', '{RUN_STATUS}'])"""


def conversation_page(reader: Reader, request: GetConversation, prices: Prices) -> ConversationAnswer:
    agent_id = request.agent
    earliest, latest = reader.span(agent_id)
    if request.last < earliest:
        reader.record(agent_id, request.last)  # It raises, and says that this version has expired.
    first, last = max(request.first, earliest), min(request.last, latest)
    steps, has_messages = [], False
    if first <= last:
        if request.newest:
            first = _reach(reader, agent_id, last, first, request.limit)
        else:
            last = _reach(reader, agent_id, first, last, request.limit)
        start = _reach(reader, agent_id, first - 1, earliest, CONTEXT_RECORDS) if first > earliest else first
        story = storyline_of(reader, agent_id, start, last, is_earliest=start == earliest)
        _link_children(reader, agent_id, story.steps, last)
        _link_successors(reader, story.steps)
        shower = StepShower(prices, request.text_max, request.image_bytes_max)
        steps, has_messages = shower.show(story.steps, first, first == last), story.has_messages
    return {
        "agent_id": agent_id,
        "first": first,
        "last": last,
        "earliest": earliest,
        "latest": latest,
        "has_messages": has_messages,
        "steps": steps,
    }


def _reach(reader: Reader, agent_id: str, start: int, goal: int, limit: int) -> int:
    """How far `limit` records go from one version toward another. A streamed text stays with its start."""
    way = 1 if goal >= start else -1
    goal = start + way * min(abs(goal - start), VERSIONS_MAX - 1)
    rows = reader.engine.rows(
        f"""SELECT version, {DELTA_BYTES_SQL} + length(cause_input) + length(ext['{CALLS}']) FROM records
        WHERE {MAIN} AND version BETWEEN %(low)s AND %(high)s AND NOT ({_ONLY_STREAMS})
        ORDER BY agent_id {"ASC" if way > 0 else "DESC"}, version {"ASC" if way > 0 else "DESC"}
        LIMIT 1 BY version LIMIT {limit + 1}""",
        {"agent": agent_id, "low": min(start, goal), "high": max(start, goal)},
    )
    fitting = sum(total <= READ_BYTES_MAX for total in accumulate(size for _, size in rows[:limit]))
    if len(rows) <= (taken := max(1, fitting)):
        return goal
    return int(rows[taken][0] - 1 if way > 0 else rows[taken - 1][0])


def storyline_of(reader: Reader, agent_id: str, start: int, last: int, *, is_earliest: bool) -> Storyline:
    walk = reader.walk(agent_id, start if is_earliest else start - 1, last)
    story = Storyline() if is_earliest else Storyline(next(walk)[1].state)
    for record, head in walk:
        story.add(record, head.state)
    return story


def _link_children(reader: Reader, agent_id: str, steps: Sequence[StoryStep], last: int) -> None:
    """Only a child knows of its parent. It cannot be older than that, which keeps the search short."""
    if not steps:
        return
    since_us = 0 if steps[0].time_unknown else min(step.time_us for step in steps) - CLOCK_SKEW_US_MAX
    children = reader.engine.rows(
        f"""SELECT agent_id, min(arrayFirst(parent -> parent.1 = %(agent)s, parents).2) AS at FROM records
        WHERE version = 0 AND time >= {time_sql(since_us)} AND has(parents.agent_id, %(agent)s)
            AND kind = 'init' AND _wrong_hash = ''
        GROUP BY agent_id HAVING at BETWEEN %(first)s AND %(last)s
        ORDER BY at DESC, agent_id DESC LIMIT {CHILDREN_MAX}""",
        {"agent": agent_id, "first": steps[0].version, "last": last},
    )
    calls = [item for step in steps for item in step.items if item.kind in ("tool_call", "handoff")]
    for child, version in reversed(children):
        under_way = [
            call
            for call in calls
            if call.step.version <= version and (call.is_pending or version < call.last_version)
        ]
        begun = [call for call in under_way if version in call.call_versions]
        # Among several calls there is no telling which has started it.
        if len(fitting := begun or under_way) == 1:
            fitting[0].agents.append(child)
        else:
            step = next(step for step in reversed(steps) if step.version <= version)
            step.items.append(
                StoryItem("handoff", step, status="spawned", agents=[child], revised_at=version)
            )


def _link_successors(reader: Reader, steps: Sequence[StoryStep]) -> None:
    """A program may hand over to an agent that exists already. A framework's hand-over stays in one agent."""
    handoffs = [item for step in steps for item in step.items if item.kind == "handoff" and item.is_plain]
    if names := sorted({item.name for item in handoffs}):
        rows = reader.engine.rows("SELECT agent_id FROM heads WHERE agent_id IN %(names)s", {"names": names})
        known = {name for (name,) in rows}
        for item in handoffs:
            if item.name in known and item.name not in item.agents:
                item.agents.append(item.name)
