"""A tracked agent as a row of the snapshot table. This is a stored format.

The Avro fields hold the head, for any reader. The field `memory` holds the workers' own bookkeeping as JSON,
with a number for its format. Format 1, which has no number, is migrated. Bookkeeping that cannot be read is
started anew from the Avro fields, which costs the rules' windows but not the state.
"""

import base64
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from statelog_processors.core.alerting import CLOCK_JUMP_US, NEVER, restore_alerts
from statelog_processors.core.fold import Fold
from statelog_processors.core.rewinding import Handover, RecentOps
from statelog_processors.core.segment import MARK_BYTES, Segment, mark
from statelog_processors.core.tracked_agent import GivenVerdict, TrackedAgent
from statelog_processors.core.watch import SavedMemories, Watch
from statelog_schemas.errors import BrokenChain
from statelog_schemas.messages.snapshots import AgentSnapshot, decode_snapshot, encode_snapshot
from statelog_schemas.record import decode_record, encode_record
from statelog_schemas.record.chain import Base, Head
from statelog_schemas.state import jsontext

FORMAT = 2
_SEGMENT_FLAGS = ("ended", "defeated", "reported", "settled")

Saved = dict[str, Any]

log = logging.getLogger(__name__)


def encode_agent(agent: TrackedAgent, memories: Callable[[Watch], SavedMemories]) -> bytes:
    """`memories` gives a watch's saved memories. Raises TypeError if one of them is not JSON."""
    fold, head = agent.fold, agent.fold.head
    # Memories come first, since a failure to save one opens an alert.
    saved = [memories(watch) for watch in agent.watches]
    watches = list(map(_watch_fields, agent.watches, saved))
    kept: Saved = {
        "format": FORMAT,
        **_head_fields(head),
        "main": _segment_fields(fold.main),
        "top": fold.top,
        "turn": fold.turn,
        "watch": watches[0],
        "latest": (agent.moved_us, agent.ended, agent.imported),
    } | _present(
        others=[_segment_fields(each) | {"state": _state_fields(each.head)} for each in fold.others],
        handovers=[(*each[:2], each.hash.hex(), _state_fields(each.head)) for each in fold.handovers],
        recent_ops=fold.recent_ops.saved(),
        damaged=fold.damaged,
        excused=fold.excused + 1,
        missing=fold.missing,
        side_watches=dict(zip(agent.side_watches, watches[1:], strict=True)),
        gap_since_us=agent.gap_since_us != NEVER and [agent.gap_since_us],
        groups=agent.groups,
        cut_off=agent.cut_off,
        idle=agent.idle,
        held_writer=agent.held_writer is not None and [agent.held_writer],
        team=agent.team,
        verdicts=[(proposal, *given) for proposal, given in agent.verdicts.items()],
        lag=agent.lag,
    )
    return encode_snapshot(
        AgentSnapshot(
            agent_id=agent.key,
            agent_type=agent.watch.agent_type,
            tags=agent.watch.tags,
            version=head.version,
            hash=head.hash,
            time_us=head.time_us,
            state=jsontext.dumps(head.state),
            state_hash=jsontext.state_hash(head.state),
            schema_version=head.base.schema_version,
            ended=fold.main.ended,
            behind=fold.top > head.version,
            position=agent.position,
            arrival_us=agent.arrival_us,
            revision=agent.revision,
            memory=jsontext.dumps(kept),
            held=[encode_record(record) for each in (fold.main, *fold.others) for record in each.held],
        )
    )


def decode_agent(value: bytes) -> TrackedAgent:
    """Raises InvalidInput if not even the Avro fields can be read."""
    snapshot = decode_snapshot(value)
    agent = _bare_agent(snapshot)
    try:
        kept = jsontext.loads(snapshot.memory)
        _READERS[kept.get("format", 1)](agent, snapshot, kept)
    except Exception as error:
        log.warning("An agent's bookkeeping is unreadable (%s), and starts anew.", type(error).__name__)
        agent = _bare_agent(snapshot)
        # Without these, its alerts would never resolve and an erasure would miss its groups.
        with suppress(Exception):
            kept = jsontext.loads(snapshot.memory)
            agent.groups = [[str(rule), str(group)] for rule, group in kept.get("groups", ())]
            agent.watch.alerts = restore_alerts(kept.get("watch", kept).get("alerts"))
    return agent


def _bare_agent(snapshot: AgentSnapshot) -> TrackedAgent:
    version, base = snapshot.version, Base(schema_version=snapshot.schema_version)
    state = jsontext.loads(snapshot.state)
    head = Head(version, snapshot.hash, snapshot.time_us, state, len(snapshot.state), base=base)
    main = Segment("", 0, version, marks=mark(head.hash), head=head, ended=snapshot.ended)
    return TrackedAgent(
        key=snapshot.agent_id,
        fold=Fold(main, top=version),
        watch=Watch(snapshot.agent_type, snapshot.tags),
        agent_type=snapshot.agent_type,
        tags=snapshot.tags,
        ended=snapshot.ended,
        moved_us=snapshot.arrival_us,
        position=snapshot.position,
        arrival_us=snapshot.arrival_us,
        revision=snapshot.revision,
    )


def _read_format_2(agent: TrackedAgent, snapshot: AgentSnapshot, kept: Saved) -> None:
    held = list(map(decode_record, snapshot.held))

    def segment(fields: Saved, head: Head | None) -> Segment:
        name, first, last, follows, marks, writers, standing, turns, resolve, count = fields["is"]
        first_turn, last_turn, turn = map(int, turns)
        own, held[:count] = held[:count], []
        return Segment(
            name, int(first), int(last), bytes.fromhex(follows), base64.b64decode(marks),
            [(int(version), writer) for version, writer in writers], head, own,
            standing=standing, resolve=resolve and (int(resolve[0]), int(resolve[1])),
            first_turn=first_turn, last_turn=last_turn, turn=turn,
            **{flag: flag in fields["flags"] for flag in _SEGMENT_FLAGS},
        )  # fmt: skip

    agent.fold = Fold(
        main=segment(kept["main"], _completed(agent.fold.head, kept)),
        others=[segment(each, _read_state(each["state"])) for each in kept.get("others", ())],
        recent_ops=RecentOps.restored(kept.get("recent_ops", ())),
        handovers=[
            Handover(name, writer, bytes.fromhex(digest), _read_state(state))
            for name, writer, digest, state in kept.get("handovers", ())
        ],
        damaged=list(map(int, kept.get("damaged", ()))),
        turn=int(kept["turn"]),
        excused=kept.get("excused", 0) - 1,
        missing=[(int(first), int(last)) for first, last in kept.get("missing", ())],
        top=int(kept["top"]),
    )
    agent.watch = _read_watch(kept["watch"])
    agent.side_watches = {name: _read_watch(each) for name, each in kept.get("side_watches", {}).items()}
    moved_us, agent.ended, agent.imported = kept["latest"]
    agent.moved_us, agent.idle = int(moved_us), bool(kept.get("idle"))
    agent.held_writer = next(map(str, kept.get("held_writer", ())), None)
    agent.gap_since_us = int(kept.get("gap_since_us", [NEVER])[0])
    agent.groups = [[rule, group] for rule, group in kept.get("groups", ())]
    agent.cut_off = {key: (int(us), float(limit)) for key, (us, limit) in kept.get("cut_off", {}).items()}
    agent.verdicts = {proposal: GivenVerdict(*given) for proposal, *given in kept.get("verdicts", ())}
    agent.team = str(kept.get("team", ""))
    agent.lag = list(map(int, kept.get("lag", ())))


def _read_format_1(agent: TrackedAgent, snapshot: AgentSnapshot, kept: Saved) -> None:
    """Release 0.1.0 kept one line with its holes, and of each losing branch only where it ended."""
    fold, main, watch = agent.fold, agent.fold.main, agent.watch
    main.head = head = _completed(fold.head, kept)
    main.marks = bytes.fromhex(kept["recent"]) or main.marks
    main.writers = [(int(first), writer) for first, writer in kept["writers"]]
    if jumps := [at for at, (_, writer) in enumerate(main.writers[:-1]) if writer is None]:
        # The head last jumped to an anchor here, and that may have been a stray.
        earlier, (hole, _), main.writers = (
            main.writers[: jumps[-1]],
            main.writers[jumps[-1]],
            main.writers[jumps[-1] + 1 :],
        )
        main.first, main.name = main.writers[0][0], "jump"
        fold.others.append(Segment("", 0, hole - 1, writers=earlier))
    for each in kept.get("branches", ()):
        branch = Segment(
            each["tip"], int(each["first"]), int(each["last"]), marks=bytes.fromhex(each["tip"])[:MARK_BYTES]
        )
        branch.writers, branch.standing, branch.settled = (
            [(branch.first, each["writer"])],
            "lost",
            each["settled"],
        )
        branch.defeated = branch.reported = True
        fold.others.append(branch)
    if not any(last < head.version for _, last in kept.get("missing", ())):
        fold.excused = head.version
    fold.find_missing()
    for record in map(decode_record, snapshot.held):
        with suppress(BrokenChain):
            list(fold.accept(record))
    agent.imported, agent.moved_us = kept.get("imported", False), int(kept["moved_us"])
    agent.gap_since_us = int(kept.get("gap_since_us", [NEVER])[0]) if fold.missing else NEVER
    agent.groups = [[rule, group] for rule, group in kept.get("groups", ())]
    watch.alerts, watch.saved = restore_alerts(kept.get("alerts")), SavedMemories(dict(kept["rules"]))
    watch.unchecked, watch.moved_us = frozenset(kept.get("unchecked", ())), agent.moved_us
    if head.time_us <= agent.moved_us + CLOCK_JUMP_US:
        watch.believed_us, watch.believed_arrival_us = head.time_us, agent.moved_us


_READERS = {1: _read_format_1, 2: _read_format_2}


def _present(**fields: Any) -> Saved:
    return {name: value for name, value in fields.items() if value}


def _head_fields(head: Head) -> Saved:
    """What the Avro fields do not say of a head."""
    base = head.base
    return {
        "head": (head.state_bytes, head.delta_bytes, head.clock),
        "base": (base.version, base.hash.hex(), base.weight, base.resources),
    }


def _completed(head: Head, fields: Saved) -> Head:
    version, digest, weight, resources = fields["base"]
    state_bytes, delta_bytes, clock = fields["head"]
    head.state_bytes, head.delta_bytes, head.clock = int(state_bytes), int(delta_bytes), dict(clock)
    head.base = Base(
        int(version), bytes.fromhex(digest), int(weight), head.base.schema_version, dict(resources)
    )
    return head


def _state_fields(head: Head | None) -> Saved | None:
    if head is None:
        return None
    at = head.version, head.hash.hex(), head.time_us, head.base.schema_version
    return {"at": at, "value": head.state, **_head_fields(head)}


def _read_state(fields: Saved | None) -> Head | None:
    if fields is None:
        return None
    version, digest, time_us, schema_version = fields["at"]
    base = Base(schema_version=schema_version)
    return _completed(Head(int(version), bytes.fromhex(digest), time_us, fields["value"], base=base), fields)


def _segment_fields(segment: Segment) -> Saved:
    return {
        "is": (
            segment.name, segment.first, segment.last, segment.follows.hex(),
            base64.b64encode(segment.marks).decode(), segment.writers, segment.standing,
            (segment.first_turn, segment.last_turn, segment.turn), segment.resolve, len(segment.held),
        ),
        "flags": [flag for flag in _SEGMENT_FLAGS if getattr(segment, flag)],
    }  # fmt: skip


def _watch_fields(watch: Watch, saved: SavedMemories) -> Saved:
    return {
        "of": (watch.agent_type, watch.tags),
        "times": (watch.moved_us, watch.believed_us, watch.believed_arrival_us),
        "rules": saved.values,
    } | _present(
        versions=saved.versions,
        alerts=watch.alerts and list(watch.alerts.values()),
        unchecked=watch.unchecked and sorted(watch.unchecked),
        owed=watch.owed_record
        and (sorted(watch.owed), base64.b64encode(encode_record(watch.owed_record)).decode()),
    )


def _read_watch(fields: Saved) -> Watch:
    agent_type, tags = fields["of"]
    watch = Watch(
        agent_type,
        dict(tags),
        alerts=restore_alerts(fields.get("alerts")),
        saved=SavedMemories(dict(fields["rules"]), dict(fields.get("versions", {}))),
        unchecked=frozenset(fields.get("unchecked", ())),
    )
    watch.moved_us, watch.believed_us, watch.believed_arrival_us = map(int, fields["times"])
    if "owed" in fields:
        keys, record = fields["owed"]
        watch.owed, watch.owed_record = frozenset(keys), decode_record(base64.b64decode(record))
    return watch
