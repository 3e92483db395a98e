"""Reading records and states from the store.

A state is always replayed from an anchor with every hash checked, so a read gives the exact state or
an error that names the version at fault.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain as concatenated
from itertools import groupby
from typing import Any, NamedTuple

from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import BrokenChain, UnknownAgent, UnknownVersion
from statelog_schemas.limits import MIB, VERSION_MAX
from statelog_schemas.record import Record, chain
from statelog_schemas.record.chain import CLOCK_SKEW_US_MAX, Head, missing
from statelog_schemas.times import format_us, now_us
from statelog_sinks.clickhouse.derived import DELTA_BYTES_SQL
from statelog_sinks.clickhouse.rows import ENTRY_SQL, Entry, entry_of
from statelog_sinks.clickhouse.store import Store

PAGE_RECORDS = 10_000
PAGE_BYTES = 16 * MIB
_AGENTS_PER_QUERY = 500
# What a walk back reads at first. Many walks end within it.
_NEARBY_RECORDS, _NEARBY_BYTES = 1000, MIB // 2

# These queries go to the table rather than to a view with FINAL, which takes twice as long to plan.
# Repeats are dropped here instead.
NOT_OFF_LINE = "(agent_id, version, reinterpretAsUInt64(hash)) NOT IN (SELECT * FROM off_line WHERE {agents})"
_AGENT = "agent_id = %(agent)s"
_OWN = f"{_AGENT} AND {NOT_OFF_LINE.format(agents=_AGENT)}"
MAIN = f"{_OWN} AND _wrong_hash = ''"
_BEST_FIRST = "_wrong_hash, _rank DESC"
RECORD_BYTES_SQL = f"length(anchor_state) + length(cause_input) + {DELTA_BYTES_SQL}"


class Span(NamedTuple):
    """The first and last versions of an agent's main line. A retention cut moves the first."""

    first: int
    last: int


class Reader:
    # The condition for the records of the line that is read, without copies that have a wrong hash.
    _sound = MAIN

    def __init__(self, store: Store) -> None:
        self.store = store
        self.engine = store.engine

    def latest(self, agent_id: str) -> int:
        """The latest version on the main line."""
        # `heads` still knows a last record that somebody has deleted, so reading it fails as it should.
        found = self.engine.rows(f"SELECT version FROM heads WHERE {_AGENT}", {"agent": agent_id})
        if found and self._own(agent_id) == _AGENT:
            return int(max(found)[0])
        return self._edge(agent_id, "DESC")

    def span(self, agent_id: str) -> Span:
        return Span(self._edge(agent_id, "ASC"), self.latest(agent_id))

    def first_version(self, agent_id: str, where: str, **parameters: Any) -> int | None:
        """The lowest version on the main line whose row fits an SQL condition."""
        return self._extreme("min", agent_id, where, parameters)

    def last_version(self, agent_id: str, where: str, **parameters: Any) -> int | None:
        return self._extreme("max", agent_id, where, parameters)

    def version_at(self, agent_id: str, time_us: int) -> int:
        """The version that the agent had reached at a time."""
        before, after = self.around_time(agent_id, time_us)
        return self._confirmed(agent_id, before, after)

    def replay_records_at(self, agent_id: str, time_us: int) -> list[Record]:
        """replay_records() of version_at(), in half the queries."""
        own = self._own(agent_id)
        before, after, anchor = self._around_time(own, agent_id, time_us)
        if before is not None and after == before + 1 and anchor <= before:
            records = self._between(own, agent_id, anchor, after)
            if len(records) == after - anchor + 1 and records[0].anchor:
                chain.checked(records.pop())
                return records
        return self.replay_records(agent_id, self._confirmed(agent_id, before, after))

    def record(self, agent_id: str, version: int) -> Record:
        """One record of the main line, checked against its hash."""
        own = self._own(agent_id)
        found = self._ending_at(agent_id, version, lambda: self._between(own, agent_id, version, version))
        return chain.checked(found[0])

    def replay_records(self, agent_id: str, version: int, *, has_no_branches: bool = False) -> list[Record]:
        """The nearest anchored record and those after it, up to a version. chain.replay() checks them."""
        upto = f"{_AGENT if has_no_branches else self._own(agent_id)} AND version <= %(last)s"
        anchor = f"""ifNull((SELECT version FROM records WHERE {upto} AND has_anchor AND _wrong_hash = ''
            ORDER BY agent_id DESC, version DESC LIMIT 1), 0)"""
        where = f"{upto} AND version >= {anchor}"
        records = self._ending_at(
            agent_id, version, lambda: self._select(where, agent=agent_id, last=version)
        )
        if records[0].anchor is None and records[0].version > 0:
            raise missing(agent_id, chain.checked(records[0]).version - 1)
        return records

    def head(self, agent_id: str, version: int | None = None) -> Head:
        """The agent after a version, or after its latest. `.state` is in logged form."""
        version = self.latest(agent_id) if version is None else version
        return chain.replay(self.replay_records(agent_id, version))

    def page(
        self,
        agent_id: str,
        first: int,
        last: int,
        limit: int = PAGE_RECORDS,
        *,
        from_end: bool = False,
        size: int | None = None,
    ) -> list[Record]:
        """Stored records of the main line, unchecked and in order: as many as make a fair response.

        They are the first ones of the range, or with `from_end` the last.
        """
        own, direction = self._own(agent_id), "DESC" if from_end else "ASC"
        sizes = self.engine.rows(
            f"""SELECT version, {RECORD_BYTES_SQL} FROM records
            WHERE {own} AND version BETWEEN %(first)s AND %(last)s
            ORDER BY agent_id {direction}, version {direction} LIMIT 1 BY version LIMIT %(limit)s""",
            {"agent": agent_id, "first": first, "last": last, "limit": limit},
        )
        return (
            self._between(own, agent_id, *sorted((sizes[0][0], _page_end(sizes, size)[0]))) if sizes else []
        )

    def records(self, agent_id: str, first: int = 0, last: int = VERSION_MAX) -> Iterator[Record]:
        """Stream an agent's main line as it is stored: unchecked, and with any gaps.

        Where only a copy with a wrong hash is stored, that copy stands in, so that a check names it.
        """
        while first <= last and (page := self.page(agent_id, first, last)):
            for record in page:
                check_cancelled()
                yield record
            first = page[-1].version + 1

    def walk(self, agent_id: str, first: int, last: int) -> Iterator[tuple[Record, Head]]:
        """Each record from `first` to `last` with the head after it, all checked."""
        opening = self.replay_records(agent_id, first)
        head = chain.replay(opening)
        yield opening[-1], head
        for record in self.records(agent_id, first + 1, last):
            head = chain.advance(head, record)
            yield record, head
        if head.version < last:
            raise self._absent(agent_id, head.version + 1)

    def walk_many(self, agents: Sequence[str]) -> Iterator[tuple[str, Iterator[tuple[Record, Head]]]]:
        """walk() over the whole history of many agents, in a few queries. Use each walk before the next."""
        for start in range(0, len(agents), _AGENTS_PER_QUERY):
            records = (entry.record for entry in self.entries(agents[start : start + _AGENTS_PER_QUERY]))
            for agent_id, own in groupby(records, lambda record: record.agent_id):
                yield agent_id, _folded(own)

    def walk_back(self, agent_id: str, version: int) -> tuple[Head, Iterator[Record]]:
        """The agent after a version, and its records from there to where its history begins, all checked."""
        nearby = self.page(agent_id, 0, version, _NEARBY_RECORDS, from_end=True, size=_NEARBY_BYTES)
        anchored = [at for at, record in enumerate(nearby) if record.anchor]
        if anchored and nearby[-1].version == version:
            earlier, recent = nearby[: anchored[-1]], nearby[anchored[-1] :]
        else:
            earlier, recent = [], self.replay_records(agent_id, version)
        return chain.replay(recent), concatenated(reversed(recent), self._before(recent[0], earlier))

    def _before(self, later: Record, page: list[Record]) -> Iterator[Record]:
        """The records before a checked one, newest first. `page` has the nearest, if they have been read."""
        agent_id, limit = later.agent_id, PAGE_RECORDS if page else _NEARBY_RECORDS
        while later.version > 0 and (
            page := page or self.page(agent_id, 0, later.version - 1, limit, from_end=True)
        ):
            for record in reversed(page):
                check_cancelled()
                if problem := link_problem(chain.checked(record), later):
                    raise problem
                yield (later := record)
            page, limit = [], PAGE_RECORDS
        if later.anchor is None:
            raise missing(agent_id, later.version - 1)

    def entries(
        self,
        agents: Sequence[str] | None = None,
        *,
        since_us: int | None = None,
        until_us: int | None = None,
        agent_type: str | None = None,
        by_time: bool = False,
        branches: bool = False,
    ) -> Iterator[Entry]:
        """Stream the stored records of some agents or of all, unchecked, each once.

        The order is by agent and version, or by time first. Both times are inclusive. With `branches`,
        records off the main line and copies with a wrong hash come too, in log order within a version.
        """
        if agents is not None and not agents:
            return
        chosen = "1" if agents is None else "agent_id IN %(agents)s"
        # A record that is still dated in the future comes from a wrong clock, and counts from its arrival.
        soon = f"fromUnixTimestamp64Micro(toInt64({now_us() + CLOCK_SKEW_US_MAX}), 'UTC')"
        time = f"if(time > {soon}, _arrival, time)"
        conditions = {
            chosen: True,
            f"_wrong_hash = '' AND {NOT_OFF_LINE.format(agents=chosen)}": not branches,
            f"{time} >= fromUnixTimestamp64Micro(toInt64(%(since)s))": since_us is not None,
            f"{time} <= fromUnixTimestamp64Micro(toInt64(%(until)s))": until_us is not None,
            "agent_type = %(type)s": agent_type is not None,
        }
        where = " AND ".join(condition for condition, wanted in conditions.items() if wanted)
        given = {"agents": list(agents or ()), "since": since_us, "until": until_us, "type": agent_type}
        key = f"{time}, agent_id, version" if by_time else "agent_id, version"
        rest, leading = "1", time if by_time else None
        while sizes := self.engine.rows(
            f"""SELECT toUnixTimestamp64Micro({time}), agent_id, version, {RECORD_BYTES_SQL} FROM records
            WHERE {where} AND {rest} ORDER BY {key} LIMIT {PAGE_RECORDS * (5 if by_time else 1)}""",
            given,
        ):
            end = _page_end(sizes)
            given.update(end_time=end[0], end_agent=end[1], end_version=end[2])
            rows = self.engine.rows(
                f"""SELECT {ENTRY_SQL} FROM records WHERE {where} AND {rest} AND NOT {_after("end", leading)}
                ORDER BY {key}, _rank DESC LIMIT 1 BY agent_id, version, hash, _wrong_hash""",
                given,
            )
            yield from map(entry_of, rows)
            given.update(start_time=end[0], start_agent=end[1], start_version=end[2])
            rest = _after("start", leading)

    def around_time(self, agent_id: str, time_us: int) -> tuple[int | None, int | None]:
        """The last version made by a time, and the first made after it.

        The search stops at the first record dated later, so a backdated record cannot change what an
        earlier time reads. It passes a record whose clock was surely ahead: one dated well after its own
        arrival, which a later record or the present contradicts. That one counts from its arrival.
        """
        return self._around_time(self._own(agent_id), agent_id, time_us)[:2]

    def _around_time(self, own: str, agent_id: str, time_us: int) -> tuple[int | None, int | None, int]:
        """The third item is the last anchored version that is dated by then, or 0."""
        given = {"agent": agent_id, "time": time_us, "soon": now_us() + CLOCK_SKEW_US_MAX}
        times = f"""SELECT version, has_anchor, toUnixTimestamp64Micro(time) AS dated,
            toUnixTimestamp64Micro(_arrival) AS arrived, dated > arrived + {CLOCK_SKEW_US_MAX} AS early
            FROM records WHERE {own} AND _wrong_hash = ''"""
        [[before, after, doubtful, anchor]] = self.engine.rows(
            f"""WITH dated <= %(time)s AS made
            SELECT maxIfOrNull(version, made), minIfOrNull(version, NOT made),
                argMinIf(early, version, NOT made), maxIf(version, made AND has_anchor) FROM ({times})""",
            given,
        )
        if after is None or not (doubtful or (before is not None and before > after)):
            return before, after, anchor
        judged = f"""SELECT version,
            early AND (dated > min(dated) OVER (ORDER BY version DESC)
                OR (dated > %(soon)s AND %(time)s <= %(soon)s)) AS ahead,
            dated <= %(time)s OR (ahead AND arrived <= %(time)s) AS made FROM ({times})"""
        [[after]] = self.engine.rows(
            f"SELECT minIfOrNull(version, NOT made AND NOT ahead) FROM ({judged})", given
        )
        reached = f"made AND version <= {VERSION_MAX if after is None else after - 1}"
        [[before]] = self.engine.rows(f"SELECT maxIfOrNull(version, {reached}) FROM ({judged})", given)
        return before, after, anchor

    def _confirmed(self, agent_id: str, before: int | None, after: int | None) -> int:
        """The version that around_time() found, unless the records that show it are missing or untrue."""
        if before is None:
            first = self.record(agent_id, self._edge(agent_id, "ASC"))
            if first.anchor is None:
                raise missing(agent_id, first.version - 1)
            raise UnknownVersion(
                f"The time asked for is before the first stored record of agent {agent_id!r}, "
                f"which is version {first.version} at {format_us(first.time_us)}.",
                agent_id=agent_id,
            )
        # The answer rests on the time of the next record too, so that one must be there and be true.
        if after is not None or self.latest(agent_id) > before:
            self.record(agent_id, before + 1)
        return before

    def _own(self, agent_id: str) -> str:
        """The SQL condition for this agent's main line.

        Most agents have no branches, and get a cheaper form: asking takes less than planning the other.
        """
        diverged = self.engine.rows(
            f"SELECT 1 FROM divergences WHERE {_AGENT} AND notEmpty(off_line)", {"agent": agent_id}
        )
        return _OWN if diverged else _AGENT

    def _between(self, own: str, agent_id: str, first: int, last: int) -> list[Record]:
        where = f"{own} AND version BETWEEN %(first)s AND %(last)s"
        return self._select(where, agent=agent_id, first=first, last=last)

    def _select(self, where: str, **parameters: Any) -> list[Record]:
        rows = self.engine.rows(
            f"SELECT {ENTRY_SQL} FROM records WHERE {where} ORDER BY version, {_BEST_FIRST}", parameters
        )
        records = (entry_of(row).record for row in rows)
        return [next(copies) for _, copies in groupby(records, lambda record: record.version)]

    def _extreme(self, function: str, agent_id: str, where: str, parameters: dict[str, Any]) -> int | None:
        found: int | None = self.engine.rows(
            f"SELECT {function}OrNull(version) FROM records WHERE {self._sound} AND ({where})",
            {"agent": agent_id, **parameters},
        )[0][0]
        return found

    def _edge(self, agent_id: str, direction: str) -> int:
        given, order = {"agent": agent_id}, f"ORDER BY agent_id {direction}, version {direction} LIMIT 1"
        if found := self.engine.rows(f"SELECT version FROM records WHERE {self._sound} {order}", given):
            return int(found[0][0])
        # `heads` is asked before the last look, or a first record that arrives in between would seem lost.
        known = self.engine.rows(f"SELECT version FROM heads WHERE {_AGENT}", given)
        if found := self.engine.rows(f"SELECT version FROM records WHERE {_OWN} {order}", given):
            return int(found[0][0])
        if known:
            raise missing(agent_id, known[0][0])
        raise unknown_agent(agent_id)

    def _ending_at(self, agent_id: str, version: int, read: Callable[[], list[Record]]) -> list[Record]:
        """What `read` gives, if its last record is that version. Otherwise this raises why it is not."""
        if (records := read()) and records[-1].version == version:
            return records
        absent = self._absent(agent_id, version)
        # What looks like a gap may be a record that has arrived since the first look.
        if isinstance(absent, BrokenChain) and (records := read()) and records[-1].version == version:
            return records
        raise absent

    def _absent(self, agent_id: str, version: int) -> Exception:
        first, last = self.span(agent_id)
        facts = {"agent_id": agent_id, "version": version}
        if version > last:
            return UnknownVersion(
                f"Version {version} of agent {agent_id!r} is not stored yet. Its latest is {last}.", **facts
            )
        if (
            version < first
            and self._between(self._own(agent_id), agent_id, first, first)[0].anchor is not None
        ):
            return UnknownVersion(
                f"Version {version} of agent {agent_id!r} has expired or has not arrived. "
                f"Its stored history begins at version {first}.",
                **facts,
            )
        return missing(agent_id, version)


def _folded(records: Iterator[Record]) -> Iterator[tuple[Record, Head]]:
    head = None
    for record in records:
        head = chain.start(record) if head is None else chain.advance(head, record)
        yield record, head


def _after(name: str, leading: str | None) -> str:
    """The rows after a place, in order of a `leading` time if there is one, then agent and version.

    It is spelled out, because the primary key is not used for a comparison of tuples.
    """
    agent, time = f"%({name}_agent)s", f"fromUnixTimestamp64Micro(toInt64(%({name}_time)s))"
    later = f"(agent_id > {agent} OR (agent_id = {agent} AND version > %({name}_version)s))"
    return f"({leading} > {time} OR ({leading} = {time} AND {later}))" if leading else later


def _page_end(rows: list[list[Any]], size: int | None = None) -> list[Any]:
    """The row at which a page is full. Each row ends with its size in bytes."""
    total = 0
    for row in rows:
        total += row[-1]
        if total >= (size or PAGE_BYTES):
            return row
    return rows[-1]


def unknown_agent(agent_id: str) -> UnknownAgent:
    return UnknownAgent(f"No record of agent {agent_id!r} is stored.", agent_id=agent_id)


def hash_problem(record: Record) -> BrokenChain | None:
    try:
        chain.checked(record)
    except BrokenChain as problem:
        return problem
    return None


def link_problem(earlier: Record, record: Record) -> BrokenChain | None:
    if earlier.version != record.version - 1:
        return missing(record.agent_id, record.version - 1)
    return None if earlier.hash == record.prev_hash else chain.unlinked(record)
