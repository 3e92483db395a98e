"""One pass over all of an agent's records, which replays every branch and finds the main line.

Nearly every agent is one unbroken chain, and for that nothing is remembered. From the first version that
is missing, claimed twice or not linked, the links of all records are kept until the end.
"""

from collections.abc import Sequence
from typing import NamedTuple

from statelog_schemas.errors import BrokenChain
from statelog_schemas.record import ZERO_HASH, Record, chain
from statelog_schemas.record.main_line import Link, MainLine, Pin, main_line

# A run without branches is replayed in one go, which copies each changed container only once.
_RUN_RECORDS_MAX = 256
_RUN_TEXT_MAX = 4 * 1024 * 1024


class PlacedRecord(NamedTuple):
    """A record with its place in the log. A smaller `order` came earlier."""

    order: tuple[int, int]
    record: Record


class ChainWalk:
    """Call take() for each version in order, and then finish(). The history begins at `first_version`."""

    def __init__(self, agent_id: str, first_version: int) -> None:
        self._agent_id, self._first_version = agent_id, first_version
        self._version = first_version - 1
        # By hash, for the records of the latest version whose state is known.
        self._heads = {ZERO_HASH: chain.Head()}
        self._run: list[Record] = []
        self._run_text = 0
        # While there is one unbroken chain: its last record, all its writers, and its last resolve.
        self._last: PlacedRecord | None = None
        self._writers: set[str] = set()
        self._resolve: PlacedRecord | None = None
        # After that: every link with its place, and by hash the records that cannot be replayed.
        self._links: list[tuple[tuple[int, int], Link]] = []
        self._faults: dict[str, BrokenChain] = {}

    def take(self, claims: Sequence[PlacedRecord]) -> None:
        """Take the distinct records of one version. Raises BrokenChain for lasting damage."""
        first = claims[0].record
        if first.version <= self._version or any(each.record.agent_id != self._agent_id for each in claims):
            self._replay_run()
            raise self._out_of_place(first)
        if not self._links and len(claims) == 1 and self._continues(first):
            self._extend_run(claims[0])
        else:
            self._replay_run()
            self._branch_out(claims)
        self._version = first.version

    def finish(self, pins: Sequence[Pin]) -> MainLine:
        """The main line from the first irregular version on. Raises BrokenChain at its first break."""
        self._replay_run()
        if not self._links:
            return MainLine(on=[_link(self._last.record)] if self._last else [])
        line = main_line((link for _, link in sorted(self._links)), pins, self._writers)
        expected = self._last.record.version if self._last else self._first_version
        replaced = {fork.version for fork in line.forks if fork.kind == "link"}
        for link in line.on:
            if link.version == expected + 1 and expected in replaced:
                raise chain.unlinked(Record(agent_id=self._agent_id, version=link.version, time_us=0))
            if link.version > expected:
                raise chain.missing(self._agent_id, expected)
            if link.hash in self._faults:
                raise self._faults[link.hash]
            expected += 1
        if self._resolve:
            # Strays lie beyond the line's end, so the resolve that settled them may be in its unbroken part.
            later = {link.version for order, link in self._links if order > self._resolve.order}
            by = _link(self._resolve.record)
            line.forks = [
                each if each.version in later else each._replace(resolved_by=by) for each in line.forks
            ]
        return line

    def _continues(self, record: Record) -> bool:
        if record.version != self._version + 1:
            return False
        return self._last is None or record.prev_hash == self._last.record.hash

    def _extend_run(self, placed: PlacedRecord) -> None:
        record, is_first, self._last = placed.record, self._last is None, placed
        self._writers.add(record.writer)
        if record.kind == "resolve":
            self._resolve = placed
        if is_first and record.version > 0:
            self._heads = {record.hash: chain.start(record)}
            return
        self._run.append(record)
        self._run_text += sum(len(op.old) + len(op.new) for op in record.ops)
        if len(self._run) >= _RUN_RECORDS_MAX or self._run_text > _RUN_TEXT_MAX or record.anchor:
            self._replay_run()

    def _replay_run(self) -> None:
        if self._run:
            run, self._run, self._run_text = self._run, [], 0
            head = chain.replay(run, *self._heads.values())
            self._heads = {head.hash: head}

    def _branch_out(self, claims: Sequence[PlacedRecord]) -> None:
        if not self._links and self._last:
            self._links.append((self._last.order, _link(self._last.record)))
        before, self._heads = self._heads, {}
        for order, record in claims:
            try:
                head = before.get(record.prev_hash)
                follows = head is not None and head.version == record.version - 1
                self._heads[record.hash] = (
                    chain.advance(head, record) if head and follows else chain.start(record)
                )
            except BrokenChain as fault:
                if fault.problem == "hash":
                    # An edit of a record's version shows here, and its own version is the one to name.
                    skipped = record.version > self._version + 1
                    raise chain.missing(self._agent_id, self._version + 1) if skipped else fault from None
                self._faults[record.hash.hex()] = fault
            self._links.append((order, _link(record)))

    def _out_of_place(self, record: Record) -> BrokenChain:
        chain.checked(record)
        what = "does not belong here"
        if record.version < self._first_version:
            what = f"is stored, though the versions before {self._first_version} were cut"
        message = f"Version {record.version} of agent {self._agent_id!r} {what}."
        return BrokenChain(message, agent_id=self._agent_id, version=record.version, problem="link")


def _link(record: Record) -> Link:
    hashes = record.hash.hex(), record.prev_hash.hex()
    return Link(record.version, *hashes, record.kind == "resolve", record.time_us, record.writer)
