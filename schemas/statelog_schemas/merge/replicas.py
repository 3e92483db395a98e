"""The writes that one replica of a resource knows, and the value that they add up to.

The value depends on nothing but the set of writes and the strategies. So replicas that know the same
writes agree, however and how often these reached them. Writes are taken in one order that respects
their clocks, and each is merged in three ways: the value that its writer saw is the common ancestor.
"""

from bisect import bisect_right

from statelog_schemas.errors import Conflict, InvalidInput
from statelog_schemas.merge.resources import (
    WRITES,
    Write,
    changes_json,
    changes_of,
    merges,
    write_of,
)
from statelog_schemas.merge.strategies import Strategies
from statelog_schemas.record import Record
from statelog_schemas.record.chain import CLOCK_SKEW_US_MAX, Head
from statelog_schemas.record.clocks import Clock, Stamp, is_clock
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor
from statelog_schemas.state.pointer import MISSING, Tokens
from statelog_schemas.state.type_tags import is_object


class Knowledge:
    """For each replica, its writes from the first on, without gaps."""

    def __init__(self, resource: str, strategies: Strategies) -> None:
        self.resource, self.strategies = resource, strategies
        self.writes: dict[str, list[Write]] = {}

    @property
    def seen(self) -> dict[str, int]:
        return {name: own[-1].stamp.version for name, own in self.writes.items()}

    def follow(self, record: Record, before: Head | None, after: Head) -> None:
        """Take in the next record of the replica's own log."""
        if merges(record, self.resource):
            self.writes = self.with_deltas(jsontext.loads(record.ext[WRITES])).writes
        else:
            self.note(record.agent_id, before, after)

    def note(self, agent_id: str, before: Head | None, after: Head) -> None:
        """Take in a replica's next version, unless that is a merge of this resource."""
        if write := write_of(agent_id, self.resource, before, after, self.strategies.is_whole):
            self.writes.setdefault(agent_id, []).append(write)

    def deltas(self, since: Clock) -> dict[str, Json]:
        """As JSON, the writes that a replica lacks. Each has the entries of its clock that moved."""
        found = {}
        for name, own in self.writes.items():
            start = bisect_right(own, since.get(name, -1), key=_version)
            clock, listed = own[start - 1].stamp.clock if start else {}, []
            for write in own[start:]:
                moved = {key: seen for key, seen in write.stamp.clock.items() if clock.get(key) != seen}
                listed.append([write.stamp.version, write.time_us, moved, changes_json(write.changes)])
                clock = write.stamp.clock
            if listed:
                found[name] = {"after": own[start - 1].stamp.version if start else -1, "writes": listed}
        return found

    def with_deltas(self, deltas: Json) -> "Knowledge":
        wider = Knowledge(self.resource, self.strategies)
        wider.writes = writes = dict(self.writes)
        try:
            for name, run in deltas.items():
                writes[name] = _extended(name, writes.get(name, []), run)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise InvalidInput(
                "These are not the deltas of a resource. Pass what deltas() returned."
            ) from None
        return wider

    def value(self) -> Json:
        editor, touched = Editor({}), set[Tokens]()
        for write in self._in_order():
            if write.declares:
                _fill(editor, (), write.changes[0].new, touched)
                continue
            for path, old, new in write.changes:
                touched.add(path)
                _put(editor, path, self.strategies.merge(path, old, _get(editor, path), new))
        return _get(editor, ())

    def _in_order(self) -> list[Write]:
        """By time, with each write moved after those that it saw, however the clocks were set."""
        times = {name: [write.time_us for write in own] for name, own in self.writes.items()}
        # The first pass may move a write back, to before one that it saw. The second mends that.
        if self._settle_times(times, may_move_back=True):
            self._settle_times(times, may_move_back=False)
        timed = [
            ((time_us, name), write)
            for name, own in self.writes.items()
            for time_us, write in zip(times[name], own, strict=True)
        ]
        return [write for _, write in sorted(timed, key=lambda each: each[0])]

    def _settle_times(self, times: dict[str, list[int]], may_move_back: bool) -> bool:
        """Make each write's time later than those of the writes it saw. Returns whether any moved back."""
        every = sorted(time_us for own in times.values() for time_us in own) or [0]
        usual_us = every[(len(every) - 1) // 2]
        settled, moved_back = dict.fromkeys(times, 0), False
        # A clock's sum is greater than that of any clock before it.
        stamps = (write.stamp for own in self.writes.values() for write in own)
        for agent_id, version, clock, *_ in sorted(
            stamps, key=lambda each: each.version + _total(each.clock)
        ):
            stated_us = time_us = times[agent_id][settled[agent_id]]
            for name, earlier in times.items():
                seen = version if name == agent_id else clock.get(name, -1)
                if count := min(bisect_right(self.writes[name], seen, key=_version), settled[name]):
                    if may_move_back and earlier[count - 1] > stated_us + CLOCK_SKEW_US_MAX:
                        moved_back |= _move_back(earlier, count, stated_us, usual_us)
                    time_us = max(time_us, earlier[count - 1] + 1)
            times[agent_id][settled[agent_id]] = time_us
            settled[agent_id] += 1
        return moved_back


def _move_back(times: list[int], count: int, later_us: int, usual_us: int) -> bool:
    """A write at `later_us` saw the first `count` of a replica's writes, yet the last ones are dated later.

    Either their clock was ahead, or its own is behind. They are moved back if the replica's times leap up
    where they begin, or, with no write before them, if they lie further from the usual time than it does.
    """
    start = bisect_right(times, later_us, hi=count)
    if start:
        were_ahead = times[start] - times[start - 1] >= times[count - 1] - later_us
    else:
        were_ahead = abs(times[0] - usual_us) > abs(later_us - usual_us)
    if were_ahead:
        times[start:count] = [later_us] * (count - start)
    return were_ahead


def _version(write: Write) -> int:
    return write.stamp.version


def _total(clock: Clock) -> int:
    return sum(clock.values()) + len(clock)


def _extended(name: str, own: list[Write], run: Json) -> list[Write]:
    last, clock = (own[-1].stamp.version, own[-1].stamp.clock) if own else (-1, {})
    if run["after"] > last:
        raise Conflict(
            f"These deltas begin after writes of {name!r} that this replica lacks. "
            "Ask for deltas(since=...) with its own `seen`."
        )
    added = []
    for version, time_us, moved, listed in run["writes"]:
        changes = changes_of(listed)
        names = [token for change in changes for token in change.path]
        if not (is_clock({name: version}) and is_clock(moved) and type(time_us) is int and changes):
            raise ValueError
        if not all(type(token) is str for token in names):
            raise ValueError
        if version > last:
            clock = {**clock, **moved} if moved else clock
            added.append(Write(Stamp(name, version, clock), time_us, changes, declares=last < 0))
            last = version
    if last < 0:
        raise ValueError
    return own + added


# The editor's state holds the value under the key "", so that the value itself can be MISSING.


def _get(editor: Editor, path: Tokens) -> Json:
    return pointer.lookup(editor.state, ("", *path))


def _put(editor: Editor, path: Tokens, value: Json) -> None:
    """A change inside an object that is gone is dropped."""
    place = ("", *path)
    if is_object(pointer.lookup(editor.state, place[:-1])):
        editor.put(place, value)


def _fill(editor: Editor, path: Tokens, declared: Json, touched: set[Tokens]) -> None:
    """A first value adds only the keys that no replica has had before."""
    present = _get(editor, path)
    if present is MISSING and path not in touched:
        _put(editor, path, declared)
    elif is_object(present) and is_object(declared) and path not in touched:
        for key, value in declared.items():
            _fill(editor, (*path, key), value, touched)
