"""The way back from a record to the inputs that started it.

In each agent, the walk goes back as far as the last input, and on through every link on the way. A link
is a record that took in another agent's, as a receive or a spawned agent's first record does. The walk
needs only the links and the inputs, and reads those of many agents in one query. So a way through a
thousand messages takes a handful of queries, and not some for each message.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from statelog_history.queries import bulk
from statelog_history.queries.describe import named
from statelog_history.queries.graphs import FROM_ANOTHER, SOURCES, graph_of, nodes_at
from statelog_history.reader import Reader
from statelog_schemas.api.causality import WhyAnswer
from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.record import Ref

# The kinds of cause that come from outside the fleet.
INPUT_KINDS = ("user_input", "user", "input")
# Of an agent's records that only have a cause, so many before each visited record are shown.
CAUSES_SHOWN = 5
# One query reads about so many links and inputs, and at least a few for each agent.
ROWS_PER_QUERY = 20_000
ROWS_PER_AGENT_MIN = 16
# A walk that needs more queries than this is a long one. It then looks once at who has heard from whom in
# the whole log, and reads ahead for the agents that it may come to. Any others are still read on the way.
QUERIES_BEFORE_READING_AHEAD = 4
PAIRS_AHEAD_MAX = 50_000
AGENTS_AHEAD_MAX = 5000


def why(reader: Reader, point: Ref, limit: int) -> WhyAnswer:
    """`limit` bounds the links and causes. Each visited record and its input are shown beyond it."""
    outlines = _Outlines(reader, reader.record(*point).time_us)
    shown, pending, truncated = {point}, deque([point]), False
    # For each visited record, the version of its agent's last input, or 0 without one.
    starts: dict[Ref, int] = {}
    # For each of those starts, the version up to which the links after it have been followed.
    followed: dict[Ref, int] = {}
    origins = set[Ref]()
    while pending:
        check_cancelled()
        agent_id, version = place = pending.popleft()
        if place in starts:
            continue
        outline = outlines.back_from(place, pending)
        last_input = outline.last_input(version)
        starts[place] = last_input or 0
        start = Ref(agent_id, starts[place])
        done = followed.get(start, start.version - 1)
        followed[start] = max(done, version)
        links = [each for each in outline.links_back(version, done) if Ref(agent_id, each) not in shown]
        room = max(0, limit - len(shown))
        truncated |= len(links) > room
        for each in (*links[:room], version, start.version):
            if (found := Ref(agent_id, each)) not in shown or found == place:
                pending.extend(outline.sources.get(each, ()))
            shown.add(found)
        if last_input is not None or 0 not in outline.sources:
            origins.add(start)

    room = max(limit - len(shown), min(limit, CAUSES_SHOWN))
    causes = [each for each in _causes(reader, starts, room + len(shown)) if each not in shown][:room]
    nodes = nodes_at(reader, [*shown, *causes])
    stored = [node for node in nodes if node.place in origins]
    inputs = [node for node in stored if (cause := node.shown["cause"]) and cause["kind"] in INPUT_KINDS]
    ends = sorted(node.place for node in inputs or stored)
    return {**graph_of(nodes, truncated), "origins": [named(each) for each in ends]}


@dataclass
class _Outline:
    """All of one agent's links and inputs from version `first` to `last`. Lists are newest first."""

    first: int
    last: int
    inputs: list[int] = field(default_factory=list)
    links: list[int] = field(default_factory=list)
    # For each link, the records that it took in.
    sources: dict[int, list[Ref]] = field(default_factory=dict)

    def reaches_back_from(self, version: int) -> bool:
        return version <= self.last and (self.first == 0 or self.last_input(version) is not None)

    def last_input(self, version: int) -> int | None:
        at = bisect_left(self.inputs, -version, key=int.__neg__)
        return self.inputs[at] if at < len(self.inputs) else None

    def links_back(self, version: int, after: int) -> list[int]:
        newest = bisect_left(self.links, -version, key=int.__neg__)
        return self.links[newest : bisect_right(self.links, -(after + 1), key=int.__neg__)]


class _Outlines:
    """Reads agents' outlines as a walk needs them. `around_us` is the time of its first record."""

    def __init__(self, reader: Reader, around_us: int) -> None:
        self._reader, self._around_us = reader, around_us
        self._outlines: dict[str, _Outline] = {}
        self._queries = 0

    def back_from(self, place: Ref, soon: Iterable[Ref]) -> _Outline:
        """An outline that reaches from a record back to its input. Those needed `soon` are read with it."""
        while not self._has(place):
            self._queries += 1
            wanted = dict(sorted(each for each in (place, *soon) if not self._has(each)))
            if self._queries == QUERIES_BEFORE_READING_AHEAD + 1:
                wanted = self._upstream(wanted) | wanted
            self._read(wanted)
        return self._outlines[place.agent_id]

    def _has(self, place: Ref) -> bool:
        outline = self._outlines.get(place.agent_id)
        return outline is not None and outline.reaches_back_from(place.version)

    def _upstream(self, agents: Iterable[str]) -> dict[str, int]:
        """The unread agents that these have heard from, however indirectly, with the last version heard."""
        heard = defaultdict[str, list[Ref]](list)
        for listener, *source in self._reader.engine.rows(
            f"""SELECT agent_id, source.1, max(source.2) FROM main_line ARRAY JOIN {SOURCES} AS source
            GROUP BY agent_id, source.1 ORDER BY min(abs(toUnixTimestamp64Micro(time) - {self._around_us}))
            LIMIT {PAIRS_AHEAD_MAX}"""
        ):
            heard[listener].append(Ref(*source))
        found: dict[str, int] = {}
        pending = deque(agents)
        while pending and len(found) < AGENTS_AHEAD_MAX:
            for agent_id, version in heard.pop(pending.popleft(), ()):
                found[agent_id] = max(version, found.get(agent_id, 0))
                pending.append(agent_id)
        return {agent_id: version for agent_id, version in found.items() if agent_id not in self._outlines}

    def _read(self, wanted: dict[str, int]) -> None:
        """Take each of these agents' outlines further back. One that ends too early is begun again."""
        for agent_id, version in wanted.items():
            if agent_id not in self._outlines or self._outlines[agent_id].last < version:
                self._outlines[agent_id] = _Outline(first=version + 1, last=version)
        lasts = [self._outlines[agent_id].first - 1 for agent_id in wanted]
        each = max(ROWS_PER_AGENT_MIN, ROWS_PER_QUERY // len(wanted))
        rows = self._reader.engine.rows(
            f"""SELECT agent_id, version, cause_kind IN %(kinds)s AS is_input, {SOURCES} FROM main_line
            WHERE agent_id IN {bulk.AGENTS} AND version <= {bulk.version_of("lasts")}
                AND (is_input OR {FROM_ANOTHER})
            ORDER BY agent_id, version DESC LIMIT {each} BY agent_id""",
            {**bulk.packed(agents=wanted, lasts=lasts), "kinds": INPUT_KINDS},
        )
        counts = dict.fromkeys(wanted, 0)
        for agent_id, version, is_input, sources in rows:
            outline = self._outlines[agent_id]
            outline.first = version
            counts[agent_id] += 1
            if is_input:
                outline.inputs.append(version)
            if sources:
                outline.links.append(version)
                outline.sources[version] = [Ref(*source) for source in sources]
        for agent_id, count in counts.items():
            if count < each:
                self._outlines[agent_id].first = 0


def _causes(reader: Reader, starts: dict[Ref, int], limit: int) -> list[Ref]:
    """The latest few records with a cause from each start to its visited record, in the order of visits."""
    visits = [(*place, start, order) for order, (place, start) in enumerate(starts.items())]
    firsts = dict(sorted(((place.agent_id, start) for place, start in starts.items()), reverse=True))
    # The join gives each record to the nearest visit at or after it.
    rows = reader.engine.rows(
        f"""SELECT caused.agent_id, caused.version
        FROM (
            SELECT agent_id, version FROM main_line
            WHERE agent_id IN {bulk.AGENTS} AND has_cause AND version >= {bulk.version_of("firsts")}
        ) AS caused
        ASOF JOIN (
            SELECT item.1 AS agent_id, item.2 AS last, item.3 AS first, item.4 AS turn
            FROM {bulk.rows("visits", "Tuple(String, Int64, Int64, Int64)")}
        ) AS visits ON caused.agent_id = visits.agent_id AND caused.version <= visits.last
        WHERE caused.version >= visits.first
        ORDER BY turn, caused.version DESC LIMIT {CAUSES_SHOWN} BY turn LIMIT {limit}""",
        bulk.packed(agents=firsts, firsts=firsts.values(), visits=visits),
    )
    return [Ref(*row) for row in rows]
